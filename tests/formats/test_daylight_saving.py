"""Local times across a change of the clocks give what the same moments in UTC give."""

import re
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from reading_support import assert_same_facts, read

from flopledger.core.facts import ALLOCATIONS
from flopledger.ingest.parsing.times import TimeReader
from flopledger.simulator.formats.megatron_log import MegatronLog

ZONE = "America/New_York"
CHANGES_S = {"autumn": 1_793_512_800, "spring": 1_772_953_200}
AUTUMN_S = CHANGES_S["autumn"]


def stamp(time_s, zone="UTC"):
    return f"{datetime.fromtimestamp(time_s, ZoneInfo(zone)):%F %T}"


def in_local_time(text):
    def local(match):
        return stamp(datetime.fromisoformat(match[0]).replace(tzinfo=UTC).timestamp(), ZONE)

    return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", local, text)


def trainer_log(times_s):
    log = MegatronLog(batch=64, last_step=1000)
    for step, time_s in enumerate(times_s, 1):
        log.step(step, time_s, times_s.step)
    return "\n".join(log.lines)


def events(times_s):
    rows = (f"{job},{stamp(at_s)},step,{n}" for job in "ab" for n, at_s in enumerate(times_s, 1))
    return "\n".join(["job,time,event,step", *rows])


def gpu_series(times_s):
    rows = (f"{stamp(at_s)},{gpu},{500 + at_s % 97}" for at_s in times_s for gpu in range(2))
    return "\n".join(["timestamp,gpu,power_w", *rows])


@pytest.mark.parametrize("change", CHANGES_S)
@pytest.mark.parametrize("apart_s", [70, 2400])
@pytest.mark.parametrize("written", [trainer_log, events, gpu_series])
def test_a_run_through_the_change(tmp_path, written, apart_s, change):
    text = written(range(CHANGES_S[change] - 8000, CHANGES_S[change] + 8000, apart_s))
    _, reading, frames = read(tmp_path, in_local_time(text).encode(), ZONE)
    assert_same_facts(frames, read(tmp_path, text.encode())[2])
    assert ["daylight saving" in one for one in reading.warnings()] == [True] * (change == "autumn")


@pytest.mark.parametrize("has_elapsed", [True, False])
def test_accounting_is_settled_by_elapsed_or_else_by_a_jobs_own_order(tmp_path, has_elapsed):
    minutes = [(-90, -80, -10), (-90, -10, 5), (-20, 5, 200), (-20, 5, 30), (-300, -200, 200)]
    minutes += [(-90, -80, 10), (-90, 10, 90), (-90, -50, 40)] * has_elapsed
    lines = ["JobID|State|Submit|Start|End|AllocTRES" + "|ElapsedRaw" * has_elapsed]
    for job, own in enumerate(minutes, 1):
        times = "|".join(stamp(AUTUMN_S + 60 * minute) for minute in own)
        lines.append(
            f"{job}|COMPLETED|{times}|gres/gpu=8" + f"|{60 * (own[2] - own[1])}" * has_elapsed
        )
    text = "\n".join(lines)
    local, true = read(tmp_path, in_local_time(text).encode(), ZONE), read(tmp_path, text.encode())
    assert local[2][ALLOCATIONS].rows() == true[2][ALLOCATIONS].rows()


@pytest.mark.parametrize("written_s", [AUTUMN_S - 1800, AUTUMN_S + 1800])
def test_a_live_line_is_placed_by_when_it_was_read(written_s):
    times = TimeReader(ZONE)
    times.read_us = (written_s + 300) * 10**6
    assert times.epoch_us(stamp(written_s, ZONE)) == written_s * 10**6
