"""Seeded cases for every parser. `python tests/helpers/fuzz.py` tries very many more."""

import json
import pickle
import random
import re
from contextlib import suppress
from datetime import UTC, datetime

import polars as pl
import pytest
from damage import damaged
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from otlp_samples import REQUESTS, damaged_body
from properties import bounded, check_report, facts_in, facts_sent

from flopledger.core.errors import InputError
from flopledger.core.facts import RECORDER_ENTRIES
from flopledger.core.hosts import count_hosts, expand_gpu_indices, expand_hosts
from flopledger.ingest.formats import FORMATS
from flopledger.ingest.parsing.plain_pickle import load_plain
from flopledger.ingest.parsing.series import parse_labels
from flopledger.ingest.parsing.times import LATEST_US, TimeReader
from flopledger.ingest.parsing.values import amount, count
from flopledger.ingest.schedulers.columns import duration_s
from flopledger.ingest.schedulers.slurm_values import gres_gpus, tres_gpus

from samples import OTHER_LAYOUTS, SAMPLES, TEXT_SAMPLES
from support import only_job, write

CASES = 12
seeded = settings(max_examples=40, deadline=None, derandomize=True, phases=[Phase.generate])
each_format = pytest.mark.parametrize("name", [found.name for found in FORMATS])


def damaged_files(name, cases):
    chance = random.Random(name)
    seeds = [data for own, data in (*SAMPLES, *OTHER_LAYOUTS) if own == name]
    return (damaged(seeds[n % len(seeds)], chance) for n in range(cases))


@each_format
def test_damage_gives_facts_or_a_short_refusal(tmp_path, name):
    for data in damaged_files(name, CASES):
        (tmp_path / "rank_1").write_bytes(data)
        assert facts_in(tmp_path / "rank_1")[0] in {None, *(found.name for found in FORMATS)}


@pytest.mark.parametrize(("name", "data"), OTHER_LAYOUTS, ids=[name for name, _ in OTHER_LAYOUTS])
def test_the_other_layouts_are_sound_before_they_are_damaged(tmp_path, name, data):
    (tmp_path / "rank_1").write_bytes(data)
    assert facts_in(tmp_path / "rank_1")[0] == name


def test_what_is_read_of_damaged_files_can_be_analysed_and_shown(tmp_path):
    for found in FORMATS:
        (tmp_path / found.name).mkdir()
        (tmp_path / found.name / "rank_1").write_bytes(*damaged_files(found.name, 1))
    check_report(tmp_path)


def test_a_step_number_that_leaps_does_not_overflow_the_analysis(tmp_path):
    text = TEXT_SAMPLES["nemo"].replace('"step": 11,', f'"step": {10**13},')
    job = only_job(write(tmp_path / "log", text), "--gpus=1")
    assert sum(job["ledger"].values()) == pytest.approx(job["gpu_hours"] * 3600)
    assert job["steps"] > 10**12


def test_a_pickles_text_need_not_be_unicode(tmp_path):
    dump = json.loads(TEXT_SAMPLES["flight_recorder"])
    dump["entries"][0]["frames"] = [{"name": "f", "filename": "/caf\udce9/a.py", "line": 1}]
    (path := tmp_path / "rank_1").write_bytes(pickle.dumps(dump))
    assert facts_in(path)[1][RECORDER_ENTRIES]["caller"][0] == "f (/caf?/a.py:1)"
    dump["pg_config"]["0"]["desc"] = "\ud800"
    path.write_bytes(pickle.dumps(dump))
    assert facts_in(path) == (None, {})


@pytest.mark.parametrize("name", REQUESTS)
def test_a_damaged_request_gives_facts_or_is_no_protobuf(name):
    signal, request = REQUESTS[name]
    whole = facts_sent(signal, request.SerializeToString())
    assert (bool(whole.facts), whole.rejected) == (True, {})
    chance = random.Random(name)
    for _ in range(CASES):
        facts_sent(signal, damaged_body(name, chance))


def said(path, text):
    """Every value of every column, apart from those that tell where in the file it stood."""
    path.write_text(text)
    return {
        (table.name, column.name, str(value))
        for table, frame in facts_in(path)[1].items()
        for column in frame.drop("line", "page", "check_id", strict=False)
        for value in column.drop_nulls().to_list()
    }


@pytest.mark.parametrize("name", TEXT_SAMPLES)
def test_a_file_that_is_cut_or_repeated_says_nothing_new(tmp_path, name):
    text, path = TEXT_SAMPLES[name].rstrip("\n") + "\n", tmp_path / "rank_1"
    whole, lines = said(path, text), text.splitlines(keepends=True)
    assert said(path, text * 2) in (whole, set())
    for kept in random.Random(name).sample(range(len(lines)), min(len(lines), 3)):
        part = said(path, "".join(lines[:kept]))
        # A snapshot is dated by the latest time in it, and a check by rights says that it stops.
        new = {one for one in part - whole if one[:2] != ("place_facts", "start")}
        assert not new or ("check_runs", "status", "incomplete") in new


def near(*samples):
    """Text made of the pieces that these are made of."""
    pieces = sorted({piece for text in samples for piece in re.findall(r"\d+|[A-Za-z]+|.", text)})
    edits = st.tuples(st.integers(0, 40), st.sampled_from([*pieces, "", "9" * 30, "٣", "²"]))

    def edited(text, changes):
        for at, piece in changes:
            text = text[: at % len(text)] + piece + text[at % len(text) + 1 :] or " "
        return text

    return st.builds(edited, st.sampled_from(samples), st.lists(edits, max_size=2))


@seeded
@given(near("a[08-10,3],b", "r[1-2]n[0,1].ib", "n[1-2]:0-3;m:0,2"))
def test_a_host_list_is_counted_as_it_is_expanded(text):
    with bounded(), suppress(InputError):
        assert all(expand_gpu_indices(text).values())
    try:
        hosts = expand_hosts(text)
    except InputError as error:
        with pytest.raises(InputError, match=re.escape(str(error))):
            count_hosts(text)
    else:
        assert (count_hosts(text), expand_hosts(",".join(hosts))) == (len(hosts), hosts)


@seeded
@given(
    near("2026-10-25T02:30:00.5+02:00", "Fri May  1 12:00:00 PM UTC 2026", "1.5.2026 12:00", "1e9"),
    st.sampled_from([None, "Europe/Zurich", "Pacific/Kiritimati"]),
)
def test_a_time_is_in_range_or_refused(text, zone):
    with suppress(InputError):
        assert 0 <= TimeReader(zone, "dmy").epoch_us(text) < LATEST_US


@seeded
@given(st.datetimes(datetime(1971, 1, 1), datetime(2099, 1, 1), timezones=st.just(UTC)))  # noqa: DTZ001
def test_each_spelling_of_a_time_gives_it_back(moment):
    spellings = (
        "%FT%TZ",
        "%Y/%m/%d %T",
        "%d.%m.%Y %T",
        "%a %b %e %T UTC %Y",
        "%b %d, %Y %I:%M:%S %p",
    )
    found = {TimeReader().epoch_us(moment.strftime(spelling)) for spelling in spellings}
    assert found == {int(moment.replace(microsecond=0).timestamp()) * 10**6}


@seeded
@given(near("1,234.5", "1.234,5", "2.5e3", "-0", "1 024"))
def test_a_number_is_in_range_or_refused(text):
    for read in (amount, count):
        with suppress(InputError):
            assert 0 <= read(text, "it", 10**6) <= 10**6


@seeded
@given(near("cpu=8,gres/gpu:h100=8,gres/gpu=2K", "gpu:h100:8(S:0-1),nic:4", "gres/gpu:8"))
def test_gpus_in_tres_and_gres_are_a_count_unknown_or_refused(text):
    for read in (tres_gpus, gres_gpus):
        with suppress(InputError):
            assert 0 <= (read(text).number or 0) <= 10**8


@seeded
@given(st.integers(0, 10**9), near("1-02:03:04", "59:59.123", "UNLIMITED"))
def test_a_duration_gives_back_its_seconds(seconds, other):
    text = (
        f"{seconds // 86_400}-{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    )
    own, others = pl.select(duration_s(pl.lit(pl.Series([text, other])))).to_series()
    assert (own, (others or 0) >= 0) == (seconds, True)


@seeded
@given(st.dictionaries(st.sampled_from(["gpu", "pod", "a.b"]), st.text('a"\\\n,=} ')))
def test_labels_come_back_as_they_were_written(labels):
    assert parse_labels(",".join(f"{k}={json.dumps(v)}" for k, v in labels.items())) == labels


_LEAVES = (None, True, -1, 2**70, 0.5, "", "é" * 300)


def plain_data(chance, depth=3):
    parts = [plain_data(chance, depth - 1) for _ in range(chance.randrange(5) * (depth > 0))]
    return chance.choice((parts, tuple(parts), dict(enumerate(parts)), chance.choice(_LEAVES)))


@pytest.mark.parametrize("protocol", range(2, 6))
def test_plain_data_is_loaded_and_no_part_of_it_is(protocol):
    chance = random.Random(protocol)
    for _ in range(50):
        twice = [plain_data(chance)] * 2
        data = pickle.dumps(twice, protocol)
        assert load_plain(data) == twice
        with pytest.raises(InputError):
            load_plain(data[: chance.randrange(len(data))])
