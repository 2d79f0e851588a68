"""Which price holds for which hours, and the energy that they took."""

from datetime import datetime

import pytest

from flopledger.analytics.cost.prices import PriceList
from flopledger.core.errors import InputError
from flopledger.core.facts import CONTRACTS
from flopledger.ingest.formats import detect
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source

from support import T0, event, only_job, report, write, write_events

HOUR = 3600
JUNE = int(datetime.fromisoformat("2026-06-01T00:00Z").timestamp()) - T0


def held(job, start_s, gpus, hosts):
    """Until an hour into June."""
    return [
        event("start", JUNE + start_s, job, gpus=gpus, hosts=hosts),
        event("end", JUNE + HOUR, job, state="COMPLETED"),
    ]


def test_time_with_no_dated_price_takes_the_flat_one_or_has_none(tmp_path):
    write_events(tmp_path / "events.csv", held("j", -HOUR, 8, "n1"))
    write(tmp_path / "prices.csv", "Provider;From;Price (EUR)\neast;01.06.2026;2,5\n")
    job = only_job(tmp_path, "--price", 1)
    assert (job["cost"], job["price_source"]) == (8 * 1 + 8 * 2.5, "--price; east")
    job = only_job(tmp_path)
    assert (job["cost"], job["price_source"]) == (None, "east; no price")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,2026-06-01,,8,", "line 3: the row has no price"),
        ("a,2026-06-01,,8,-1", "line 3: price is -1"),
        ("a,,,8,2", "needs a start"),
        ("a,2026-06-02,2026-06-01,8,2", "is not after the start"),
        ("a,06/01/2026,,8,2", "could be day or month first"),
        ("a,2026-06-01,,8,€2", "use one currency"),
        ("a,2026-06-01", "line 3: 2 fields"),
    ],
)
def test_one_bad_row_refuses_the_table(tmp_path, row, message):
    text = f"provider,start,end,gpus,price\na,2026-01-01,,8,$1\n{row}\n"
    source = Source(write(tmp_path / "prices.csv", text))
    with pytest.raises(InputError, match=message):
        detect(source).read(Reading(source, TimeReader()))


def price_list(*rows):
    names = ("provider", "cluster", "gpu_model", "price", "gpus", "start")
    table = [dict(zip(names, row, strict=False)) | {"pool": "/".join(row[:3])} for row in rows]
    return PriceList(CONTRACTS.from_rows(table))


@pytest.mark.parametrize(
    ("job", "price"),
    [
        (("east", "c", "NVIDIA H100 80GB HBM3"), 1),
        (("EAST", "c", "NVIDIA H100 PCIe"), 2),
        ((None, "c", "h100"), 1),
        (("east", "other", "H100"), 3),
        (("east", "c", "A100"), 3),
        (("west", None, "GB200"), None),
        (("west", None, None), 4),
        (("north", "c", "H100"), None),
        # Either provider could be meant.
        ((None, None, "B200"), None),
    ],
)
def test_the_closest_row_gives_the_price(job, price):
    prices = price_list(
        ("east", "c", "H100", 1),
        ("east", "c", "H100 PCIe", 2),
        ("east", "", "", 3),
        ("west", "", "B200", 4),
    )
    assert [rate.price for rate in prices.tariff(*job).rates] == [price] * (price is not None)


def test_contracts_add_up_and_a_later_bare_price_replaces_an_earlier():
    prices = price_list(
        ("a", "", "", 1, None, 0),
        ("a", "", "", 2, None, 10),
        ("a", "", "", 4, 8, 20),
        ("a", "", "", 8, 24, 30),
    )
    rates = prices.tariff(None, None, None).rates
    assert [(rate.start_us, rate.price) for rate in rates] == [(0, 1), (10, 2), (20, 4), (30, 7)]


def test_energy_needs_power_for_most_of_the_hours(tmp_path):
    jobs = [*held("whole", 0, 2, "n1"), *held("half", 0, 2, "n2")]
    write_events(tmp_path / "events.csv", jobs)
    samples = [
        f"{T0 + JUNE + at_s},{host},{gpu},0.5,{400 + 200 * gpu}\n"
        for host, last_s in (("n1", HOUR), ("n2", HOUR // 2))
        for gpu in (0, 1)
        for at_s in range(0, last_s, 60)
    ]
    write(tmp_path / "gpus.csv", "timestamp,host,gpu,tensor_active,power_w\n" + "".join(samples))
    energy_kwh = {job["job_id"]: job["energy_kwh"] for job in report(tmp_path)["jobs"]}
    assert energy_kwh == {"whole": pytest.approx(1.0), "half": None}
