"""`dcgmi dmon`. It prints no time, but a pipe can put one before each line."""

import re
from collections.abc import Iterator

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.ingest.parsing.gpu_tables import read_gpu_rows
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

# The short names in NVIDIA/DCGM@72fa3fe, dcgmlib/src/dcgm_fields.cpp.
_FIELDS = {
    "GPUTL": "dev_gpu_util",
    "MCUTL": "dev_mem_copy_util",
    "GRACT": "prof_gr_engine_active",
    "SMACT": "prof_sm_active",
    "TENSO": "prof_pipe_tensor_active",
    "DRAMA": "prof_dram_active",
    "POWER": "dev_power_usage",
    "TOTEC": "dev_total_energy_consumption",
    "SMCLK": "dev_sm_clock",
    "MMCLK": "dev_mem_clock",
    "TMPTR": "dev_gpu_temp",
    "MMTMP": "dev_memory_temp",
    "FBUSD": "dev_fb_used",
    "XIDER": "dev_xid_errors",
    "DVCCTR": "dev_clocks_event_reasons",
    "RPCTR": "dev_pcie_replay_counter",
    "EDVTL": "dev_ecc_dbe_vol_total",
    "URMPS": "dev_uncorrectable_remapped_rows",
    "CRMPS": "dev_correctable_remapped_rows",
    "RRF": "dev_row_remap_failure",
    "UUID#": "uuid",
    "PCBID": "pci_bus_id",
    "DVNAM": "model",
}
_HEADER = re.compile(r"(?m)#\s*(?:Entity(?:Id)?|GPU/Sw|GPU)((?:[ \t]+[A-Z][A-Z\d#]+)+)[ \t]*$")
_ROW = re.compile(
    r"(?P<stamp>.{0,200}?)[\s,|]{0,100}\bGPU(?P<part>[-_]C?I)? (?P<id>\d+)\s+(?P<cells>.*)"
)


def recognises(source: Source) -> bool:
    header = _HEADER.search(source.head_text)
    return header is not None and not _FIELDS.keys().isdisjoint(header[1].split())


def read(reading: Reading) -> Frames:
    header = _HEADER.search(reading.source.head_text)
    assert header
    titles = header[1].split()
    names = ["timestamp", "gpu", *(_FIELDS.get(title, "unused") for title in titles)]
    first = next(filter(None, map(_ROW.fullmatch, reading.source.head_text.split("\n"))), None)
    if not (first and first["stamp"].strip()):
        names[0] = "unused"
        reading.warn("no times, so these samples make no job; pipe dcgmi dmon through `ts %.s`")
    return read_gpu_rows(reading, names, _rows(reading, titles))


def _rows(reading: Reading, titles: list[str]) -> Iterator[tuple[int, list[str]]]:
    for line, text in reading.source.lines():
        if header := _HEADER.search(text):
            if header[1].split() != titles:
                raise InputError("the columns change; give each run its own file", line)
        elif row := _ROW.fullmatch(text):
            # A model's name has single spaces in it; columns have more between them.
            cells = re.split(r"\s{2,}|\t" if "DVNAM" in titles else r"\s+", row["cells"].strip())
            if row["part"]:
                reading.warn("rows of MIG instances were left out, as they do not name their GPU")
            elif len(cells) != len(titles):
                reading.skip(line, f"{len(cells)} fields where the header has {len(titles)}")
            else:
                # A text too long for its column is cut short.
                cells = ["" if cell.endswith("...") else cell for cell in cells]
                yield line, [row["stamp"].strip(" \t[]:"), row["id"], *cells]


FORMAT = Format("dcgmi_dmon", recognises, read)
