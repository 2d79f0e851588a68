"""Every public capture is read with nothing skipped, or refused for the reason given here."""

import pytest

from flopledger.core.errors import InputError
from flopledger.ingest.formats import detect
from flopledger.ingest.source import Source

from storeless import read
from support import DATA, needs_data

NO_FORMAT = "in no format that flopledger reads"
REFUSED = {
    # About the captures, and none themselves.
    "nccl/expected.json": "it has no 'timestamp'",
    **dict.fromkeys(("expected.json", "SOURCES.tsv", "LICENSE.txt", "truth/*"), NO_FORMAT),
    # Published figures, and the results of other tools.
    "ideal-timeline-AR.json.gz": "longer than",
    **dict.fromkeys(("whatif/*.json", "whatif/*.json.gz", "traces/infinitehbd-*"), NO_FORMAT),
    **dict.fromkeys(("training/*.csv", "training/*.json", "gpu/*_runlog.txt"), NO_FORMAT),
    "alltoall_empty/*": "the file is empty",
    "uio-2025-noheader.txt": "pass its --format fields as --columns",
}
# The other tests of this folder read the larger ones.
WHOLE_BYTES = 100_000


def outcome(path):
    try:
        if path.stat().st_size > WHOLE_BYTES:
            return detect(Source(path)) and "read"
        _, reading = read(path)
    except InputError as error:
        return str(error)
    return str(reading.warnings()) if reading.skipped else "read"


@needs_data
@pytest.mark.system
def test_each_is_read_or_refused_for_its_reason(subtests):
    paths = sorted(path for path in DATA.rglob("*") if path.is_file())
    assert len(paths) > 200
    for path in paths:
        reason = next((why for pattern, why in REFUSED.items() if path.match(pattern)), None)
        with subtests.test(str(path.relative_to(DATA))):
            assert reason in outcome(path) if reason else outcome(path) == "read"
