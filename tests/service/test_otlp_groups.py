"""Requests that are read together, as columns, against the same data read alone or from a file."""

import gzip
import zlib
from concurrent.futures import Future
from contextlib import closing

import polars as pl
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import NumberDataPoint

from flopledger.core.errors import StoreError
from flopledger.core.facts import COLLECTIVES, GPU_DEVICES, GPU_SAMPLES, LOG_FACTS
from flopledger.core.gpu_fields import GPU_FIELDS
from flopledger.ingest.otlp import lull, points, wire
from flopledger.ingest.otlp.batch import Group
from flopledger.ingest.otlp.committer import BatchRefusedError, Committer
from flopledger.ingest.otlp.http_bodies import _decompress
from flopledger.ingest.otlp.intake import Intake
from flopledger.ingest.otlp.logs import add_logs, read_logs
from flopledger.ingest.otlp.metrics import add_metrics, read_metrics
from flopledger.ingest.otlp.receiver import RefusalError
from flopledger.ingest.source import zstd
from flopledger.sql.store import open_store

from live import line_records, logs_request, metrics_request, point
from samples import inspector_line
from storeless import read
from support import T0, write

UTIL = "DCGM_FI_DEV_GPU_UTIL"
MIG = {"UUID": "GPU-m", "GPU_I_PROFILE": "3g.40gb"}
READINGS = [
    (UTIL, 50, {"UUID": "GPU-a", "pod": "one", "namespace": "ml"}),
    (UTIL, 50, {"UUID": "GPU-a", "pod": "two", "namespace": "ml"}),
    (UTIL, 1980, {"UUID": "GPU-b"}),
    ("DCGM_FI_DEV_GPU_TEMP", 2147483632, {"UUID": "GPU-b"}),
    ("DCGM_EXP_XID_ERRORS_COUNT", 2, {"UUID": "GPU-b", "xid": "79"}),
    ("DCGM_FI_PROF_SM_ACTIVE", 0.25, MIG | {"GPU_I_ID": "1"}),
    ("DCGM_FI_PROF_SM_ACTIVE", 0.75, MIG | {"GPU_I_ID": "2"}),
    ("gpu_clock", 2100, {"gpu_id": "5", "clock_type": "GPU_CLOCK_TYPE_SYSTEM"}),
    ("gpu_clock", 29, {"gpu_id": "5", "clock_type": "GPU_CLOCK_TYPE_VIDEO"}),
]


def scrape(host, *values, name=UTIL):
    return metrics_request([point(name, T0 + n, v, gpu="0") for n, v in enumerate(values)], host)


def together(add, requests, *more):
    group = Group.of(len(requests))
    add(group, [one.SerializeToString() for one in requests], *more)
    return group.finished(), group.tallies


def rows(table, *batches):
    return sorted(pl.concat(f for one in batches for f in one.facts[table]).rows(), key=repr)


def with_points(encoded):
    request = wire.Metrics()
    request.resources.add().scopes.add().metrics.add(name=UTIL).sum.points.extend(encoded)
    return request.SerializeToString()


FIELDS = st.one_of(
    st.builds(NumberDataPoint, time_unix_nano=st.integers(1, 2**64 - 1)),
    st.builds(NumberDataPoint, start_time_unix_nano=st.integers(0, 2**64 - 1)),
    st.builds(NumberDataPoint, as_double=st.floats(allow_nan=False)),
    st.builds(NumberDataPoint, as_int=st.integers(-(2**63), 2**63 - 1)),
    st.builds(NumberDataPoint, flags=st.integers(1, 2)),
    st.just(NumberDataPoint(exemplars=[{"as_double": 7, "time_unix_nano": 9}])),
    st.sampled_from("01").map(
        lambda n: NumberDataPoint(attributes=[{"key": "gpu", "value": {"string_value": n}}])
    ),
).map(NumberDataPoint.SerializeToString)


@settings(max_examples=60, deadline=None)
@given(st.lists(st.lists(FIELDS, max_size=6).map(b"".join), min_size=1, max_size=9))
def test_points_are_what_protobuf_makes_of_them_in_any_order_of_fields(encoded):
    body = with_points(encoded)
    found = points.split_points([body], lambda name: True, pytest.fail)
    (sent,) = ExportMetricsServiceRequest.FromString(body).resource_metrics
    for at, plain in enumerate(sent.scope_metrics[0].metrics[0].sum.data_points):
        kind = None if plain.flags & 1 else plain.WhichOneof("value")
        value = found.value[at] if found.has_value[at] else None
        assert value == (kind and float(getattr(plain, kind)))
        assert found.time_ns[at] == plain.time_unix_nano
        gpu = plain.attributes[-1].value.string_value if plain.attributes else None
        assert found.series[found.of_series[at]].labels().get("gpu") == gpu


def test_a_scrape_is_the_same_over_otlp_as_on_a_page(tmp_path):
    page = ""
    for name, value, labels in READINGS:
        stated = "".join(f'{key}="{text}",' for key, text in labels.items())
        page += f'{name}{{{stated}Hostname="n1"}} {value} {T0 * 1000}\n'
    frames, _ = read(write(tmp_path / "page", page))
    sent = [point(name, T0, value, **labels) for name, value, labels in READINGS]
    batch = read_metrics(metrics_request(sent, "n1"))
    for table in (GPU_SAMPLES, GPU_DEVICES):
        expected = sorted(table.conform(frames[table]).drop("stream").rows(), key=repr)
        assert [row[1:] for row in rows(table, batch)] == expected
    assert (len(rows(GPU_SAMPLES, batch)), batch.rejected) == (5, {"impossible_value": 1})


@pytest.mark.parametrize("chunk_bytes", [1, 2**20])
def test_no_request_of_a_group_bears_on_another(monkeypatch, chunk_bytes):
    monkeypatch.setattr(points, "_CHUNK_BYTES", chunk_bytes)
    ratio = "DCGM_FI_DEV_GPU_UTIL_RATIO"
    requests = [
        scrape("a", 50, 1980, 2000),
        scrape("idle"),
        scrape("b", 0.5, name=ratio),
        scrape("b", 70, None, name=ratio),
        metrics_request([point(UTIL, 0, 9), point("up", T0, 0)], "c"),
        metrics_request([point("node_infiniband_link_downed_total", T0, -1, device="x")], "d"),
    ]
    batch, tallies = together(add_metrics, requests)
    alone = list(map(read_metrics, requests))
    assert [(one.rejected, one.noted) for one in tallies] == [
        ({"impossible_value": 2}, {}),
        ({}, {}),
        ({}, {}),
        ({}, {"no_value": 1}),
        ({"bad_time": 1}, {"scrape_failed": 1}),
        ({"impossible_value": 1}, {}),
    ]
    assert rows(GPU_SAMPLES, batch) == rows(GPU_SAMPLES, *alone)
    assert batch.heard_us == {"a": (T0 + 2) * 10**6, "b": T0 * 10**6, "c": T0 * 10**6}


def test_inspector_lines_keep_their_file_and_their_senders_count():
    def tailed(host, lines, **more):
        records = line_records(
            f"/t/{host}.log", lines, **{"flopledger.format": "nccl_inspector"}, **more
        )
        for record in records:
            del record["attributes"][1]  # the collector does not number these
        return logs_request(records, host)

    lines = [inspector_line(0, n) for n in range(9)]
    requests = [
        tailed("a", lines[:3]),
        tailed("b", [lines[3], '{"header":', lines[4]]),
        tailed("c", lines[5:7], **{"flopledger.tz": "Mars"}),
        logs_request(line_records("/t/d.log", lines[7:]), "d"),
    ]
    batch, tallies = together(add_logs, requests, [], None)
    rejected = [{}, {"bad_inspector_record": 1}, {"bad_attribute": 2}, {}]
    assert [one.rejected for one in tallies] == rejected
    found = rows(COLLECTIVES, batch)
    assert found == rows(COLLECTIVES, *(read_logs(one, [], None) for one in requests))
    assert sorted(batch.streams[row[0]]["host"] for row in found) == list("aaabbdd")


def test_rows_that_fit_no_frame_cost_only_their_own_file():
    group = Group.of(3)
    for tally, step in zip(group.tallies, (1, 2**70, 3), strict=True):
        stream = group.batch.stream("trainer", "n1", f"/{step}.out")
        group.batch.add_rows(LOG_FACTS, [{"step": step}], stream, tally)
    assert pl.concat(group.finished().facts[LOG_FACTS])["step"].to_list() == [1, 3]
    assert [one.rejected for one in group.tallies] == [{}, {"unreadable": 1}, {}]


def test_a_body_that_is_malformed_or_that_the_store_refuses_fails_alone(store):
    def commit(batch):
        if "refused" not in batch.heard_us:
            return committer.submit(batch)
        refusal = Future()
        refusal.set_exception(BatchRefusedError("no"))
        return refusal

    bodies = [scrape(host, 50).SerializeToString() for host in ("a", "b", "refused", "c")]
    cut_point = with_points([b"\x19\x01\x02"])
    with open_store(str(store), create=True) as opened:
        with closing(Committer(opened)) as committer, closing(Intake(commit)) as intake:
            sent = [intake.submit(add_metrics, one) for one in (b"\xff", *bodies, cut_point)]
            faults = [type(one.exception(60)) for one in sent]
        stored = opened.frame("SELECT gpu FROM gpu_metrics ORDER BY gpu")["gpu"].to_list()
    fine = type(None)
    assert faults == [DecodeError, fine, fine, BatchRefusedError, fine, DecodeError]
    assert stored == ["a/0", "b/0", "c/0"]
    assert isinstance(intake.submit(add_metrics, b"").exception(), StoreError)


def test_the_wait_for_a_lull_grows_for_a_fleet_and_shrinks_for_senders_that_wait():
    learnt = lull.Lull()

    def after(groups, *events):
        for _ in range(groups):
            learnt.closed_a_group()
            for event in events:
                event()
        return learnt.length_s

    assert after(1, learnt.requested, learnt.requested, learnt.answered) == 2 * lull.SHORTEST_S
    assert after(9, learnt.requested, learnt.answered) == lull.LONGEST_S
    assert after(40, learnt.answered, learnt.requested) == lull.SHORTEST_S


def test_readings_come_back_as_sent_and_a_gpu_is_described_again_only_when_it_changes(store):
    highest = {field.column: field.highest for field in GPU_FIELDS}
    fine = dict.fromkeys(highest, 0.123456789) | {
        "nvlink_bytes_per_s": 3.0,
        "energy_j": 6e9 + 0.001,
    }
    with open_store(str(store), create=True) as opened, closing(Committer(opened)) as committer:
        for at, (model, values) in enumerate([("old", highest), ("old", fine), ("new", {})]):
            batch = read_metrics(metrics_request([point(UTIL, T0 + at, 1, modelName=model)], "a"))
            (frame,) = batch.facts[GPU_SAMPLES]
            cells = {name: pl.lit(values.get(name), pl.Float64) for name in highest}
            batch.facts[GPU_SAMPLES] = [frame.with_columns(**cells)]
            committer.submit(batch).result()
        stored = opened.read_table(GPU_SAMPLES).sort("time").select(*highest).to_dicts()
        writes = opened.frame("SELECT count() FROM changes WHERE source = 'gpu_devices'").item()
        assert (writes, opened.read_table(GPU_DEVICES)["model"].item()) == (2, "new")
    assert stored == [highest, fine, dict.fromkeys(highest)]


def test_the_oldest_streams_are_forgotten_and_then_written_again(store, monkeypatch):
    monkeypatch.setattr("flopledger.ingest.otlp.committer._REMEMBERED", 2)
    with open_store(str(store), create=True) as opened, closing(Committer(opened)) as committer:
        for host in "abcca":
            committer.submit(read_metrics(scrape(host, 50))).result()
        writes = opened.frame("SELECT count() FROM changes WHERE source = 'streams'").item()
        assert (writes, len(opened.read_streams())) == (4, 3)


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [("gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", zstd.compress)],
)
def test_a_packed_body_may_have_several_members_and_must_be_whole(encoding, pack):
    plain = bytes(range(256)) * 300
    assert _decompress(pack(plain) + pack(b"end"), encoding, len(plain) + 3) == plain + b"end"
    assert _decompress(pack(plain) + pack(b"end"), encoding, len(plain) + 2) is None
    for damaged in (pack(plain)[:-2], pack(plain) + b"junk and more junk"):
        with pytest.raises(RefusalError, match=f"not valid {encoding}"):
            _decompress(damaged, encoding, 2**20)
