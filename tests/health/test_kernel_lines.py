from datetime import UTC, datetime

import pytest

from flopledger.analytics.health.symptoms import with_year_us
from flopledger.core.xids import XIDS, Blame, Severity, xid_meaning
from flopledger.ingest.formats.kernel_log import xid_rows
from flopledger.ingest.parsing.times import TimeReader

XID = "NVRM: Xid (PCI:0000:9b:00): 79, pid=1, GPU has fallen off the bus."


def rows(text):
    return list(xid_rows(text, host=None, time_us=None, times=TimeReader()))


def us(text):
    return round(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() * 10**6)


@pytest.mark.parametrize(
    ("text", "kind", "code"),
    [
        (XID, "xid", 79),
        ("NVRM: GPU 0000:9b:00.0: GPU has fallen off the bus.", "off_bus", 0),
        ("NVRM: GPU at 0000:9B:00.0 has fallen off the bus.", "off_bus", 0),
        (
            "NVRM: The NVIDIA GPU 0000:9b:00.0\nNVRM: (PCI ID: 10de:2330) installed in this "
            "system has\nNVRM: fallen off the bus and is not responding to commands.",
            "off_bus",
            0,
        ),
        (
            "NVRM: The NVIDIA GPU 0000:9b:00.0 (PCI ID: 10de:2330) installed in this system has",
            "off_bus",
            0,
        ),
        ("nvidia-nvswitch3: SXid (PCI:0000:9b:00.0): 12028, Non-fatal, Link 32", "sxid", 12028),
        ("nvidia 0000:9b:00.0: AER: PCIe Bus Error: severity=Corrected, type=Physical", "pcie", 0),
    ],
)
def test_each_kind_of_line(text, kind, code):
    (row,) = rows(f"May 28 20:26:40 n1 kernel: [ 12.500000] {text}")
    assert (row["kind"], row["code"], row["pci"]) == (kind, code, "0000:9b:00")
    assert (row["host"], row["uptime_s"]) == ("n1", 12.5)


@pytest.mark.parametrize(
    "text",
    [
        "NVRM: The NVIDIA GPU 0000:9b:00.0 (PCI ID: 10de:2330)\nNVRM: is not supported",
        "NVRM: GPU 0000:9b:00.0: GPU serial number is 1650124014249.",
        "nvme 0000:9b:00.0: PCIe Bus Error: severity=Corrected",
        "nvidia 0000:9b:00.0: enabling device (0000 -> 0002)",
    ],
)
def test_other_lines_of_the_driver_are_no_faults(text):
    assert rows(text) == []


@pytest.mark.parametrize(
    "date",
    [
        "Jul  5 08:26:40",
        "Jul 05 08:26:40",
        "7月 05 08:26:40",
        "juil. 05 08:26:40",
        "июл 05 08:26:40",
    ],
)
def test_a_date_with_no_year_in_any_language(date):
    (row,) = rows(f"{date} n1 kernel: {XID}")
    assert (row["time"], row["yearless"]) == (None, us("2024-07-05T08:26:40"))


def test_a_date_with_a_year_in_another_language():
    (row,) = rows(f"[Di Okt  6 08:26:40 2026] {XID}")
    assert row["time"] == us("2026-10-06T08:26:40")


@pytest.mark.parametrize(
    ("local", "zone", "expected"),
    [
        ("2024-12-31T23:59", None, "2026-12-31T23:59"),
        ("2024-01-01T00:01", None, "2027-01-01T00:01"),
        ("2024-01-01T00:01", "Asia/Tokyo", "2026-12-31T15:01"),
        ("2024-06-01T00:00", None, None),
        ("2024-02-29T00:00", None, None),
    ],
)
def test_the_year_comes_from_the_other_inputs(local, zone, expected):
    span = us("2026-12-20T00:00"), us("2027-02-20T00:00")
    assert with_year_us(us(local), span, zone) == (expected and us(expected))


@pytest.mark.parametrize(
    ("date", "zone", "expected"),
    [
        ("Dec 30 08:00:00", None, "2026-12-30T08:00:00"),
        ("Jan  2 18:59:58", None, "2027-01-02T10:00:00"),
        ("Jan  2 15:00:00", "Asia/Tokyo", "2027-01-02T06:00:00"),
    ],
)
def test_an_old_line_that_a_collector_reads_now_keeps_its_date(date, zone, expected):
    line, read_us = f"{date} n1 kernel: {XID}", us("2027-01-02T10:00:00")
    (row,) = xid_rows(line, host=None, time_us=None, times=TimeReader(zone), read_us=read_us)
    assert row["time"] == us(expected)


def test_only_hardware_takes_a_node_out_and_an_unknown_code_does_not():
    assert {m.blame for m in XIDS.values() if m.severity is Severity.CRITICAL} == {Blame.HARDWARE}
    assert xid_meaning(999)[1:3] == (Blame.UNKNOWN, Severity.WARNING)
