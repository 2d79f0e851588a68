import pytest

from flopledger.core.errors import InputError
from flopledger.core.hosts import expand_hosts
from flopledger.ingest.parsing.times import TimeReader

NOON_US = 1_777_636_800_000_000  # 2026-05-01T12:00:00Z


@pytest.mark.parametrize(
    "text",
    [
        *("2026-05-01T12:00:00Z", "2026-05-01 14:00:00+02:00", "2026-05-01t12:00:00.000000000z"),
        *("1777636800", "1777636800000", "1.7776368e9", "2026/05/01 12:00:00.000"),
        *("1.5.2026 12:00", "Fri May  1 12:00:00 UTC 2026", "May 1, 2026 12:00 PM"),
        *("Fri, 01 May 2026 12:00:00 GMT", "2026-05-01 14:00:00 +0200 CEST"),
        "Fri May 01 2026 14:00:00 GMT+0200 (Central European Summer Time)",
    ],
)
def test_spellings_of_one_time(text):
    assert TimeReader().epoch_us(text) == NOON_US


@pytest.mark.parametrize(
    ("text", "reason"),
    [("01/05/2026 12:00", "day or month first"), ("soon", "not a time"), ("1e99", "outside")],
)
def test_a_time_that_cannot_be_known_is_refused(text, reason):
    with pytest.raises(InputError, match=reason):
        TimeReader().epoch_us(text)


def test_host_lists():
    assert expand_hosts("a[08-10,3],b,r[1-2]n[0,1]") == [
        *("a08", "a09", "a10", "a3", "b", "r1n0", "r1n1", "r2n0", "r2n1")
    ]


@pytest.mark.parametrize("text", ["a[1-", "a[5-1]", "a[1-999999999]", "a[1-999]b[1-999]"])
def test_a_bad_or_endless_host_list_is_refused(text):
    with pytest.raises(InputError):
        expand_hosts(text)
