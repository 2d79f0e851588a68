import json

import pytest

from flopledger.core.errors import InputError
from flopledger.core.traces import NCCL_LINES, PORT_SAMPLES
from flopledger.ingest.otlp.metrics import read_metrics
from flopledger.simulator.formats.flight_recorder import recorder_entry, write_dump

from live import metrics_request, point
from samples import exporter_line, prometheus_reply
from storeless import read, says, telemetry_of
from support import T0, only_job, write
from trace_samples import init_line, port_line

SYMBOLS, WAIT = "symbol_error_total", "port_transmit_wait_total"


def series(counter, host, *values):
    return "".join(
        port_line(counter, value, stamp=(T0 + 60 * n) * 1000, instance=f"{host}.lan:9100")
        for n, value in enumerate(values)
    )


@pytest.fixture
def evidence(tmp_path):
    def of(text, from_s=0, to_s=120):
        telemetry = telemetry_of(write(tmp_path / "n1.prom", text))
        return telemetry.port_evidence(["n1"], (T0 + from_s) * 10**6, (T0 + to_s) * 10**6)

    return of


def test_errors_count_across_a_reset_and_only_within_the_stretch(evidence):
    text = series(SYMBOLS, "n1", 50, 55, 2, 900) + series(SYMBOLS, "n2", 8, 8, 8, 8)
    assert evidence(text) == ["Port mlx5_0/1 of n1 counted 7 symbol errors meanwhile."]


def test_a_standing_count_and_congestion_like_the_others_are_nothing(evidence):
    text = series(SYMBOLS, "n1", 50, 50) + series(WAIT, "n1", 0, 900) + series(WAIT, "n2", 0, 700)
    assert evidence(text) == ["The port counters of n1 show nothing unusual meanwhile."]


def test_congestion_far_above_the_others_and_a_lower_rate(evidence):
    text = series(WAIT, "n1", 0, 900) + series(WAIT, "n2", 0, 7)
    text += series("rate_bytes_per_second", "n1", 25e9) + series(
        "rate_bytes_per_second", "n2", 5e10
    )
    rate, congestion = evidence(text)
    assert "runs at 200 Gbit/s, and that port of the other hosts at 400" in rate
    assert "900 ticks spent waiting" in congestion


def test_a_page_with_no_time_or_host_is_its_files_and_says_that_it_cannot_date(evidence):
    (sentence,) = evidence(port_line("link_downed_total", 3))
    assert sentence.endswith(
        "n1 counted 3 link losses since its counters were reset, at unknown times."
    )


def test_a_page_an_export_and_otlp_give_the_same_sample(tmp_path):
    name, labels = f"node_infiniband_{SYMBOLS}", {"device": "mlx5_0", "port": "1"}
    page = port_line(SYMBOLS, 4, stamp=T0 * 1000) + 'node_uname_info{nodename="n1.lan"} 1\n'
    reply = prometheus_reply([(T0, 4)], name, instance="n1:9100", **labels)
    sent = metrics_request([point(name, T0, 4.0, **labels), point(name, T0, None, **labels)], "n1")
    frames = [
        read(write(tmp_path / "page", page + exporter_line("DEV_GPU_UTIL", 9)))[0][PORT_SAMPLES],
        read(write(tmp_path / "reply", json.dumps(reply)))[0][PORT_SAMPLES],
        *read_metrics(sent).facts[PORT_SAMPLES],
    ]
    rows = [frame.drop("stream").rows() for frame in frames]
    assert rows[0] == rows[1] == rows[2]
    assert rows[0][0][:4] == ("n1", "mlx5_0", "1", SYMBOLS)


def test_live_averages_are_kept_for_the_job_that_they_name():
    points = [
        point("nccl_bus_bandwidth_gbs", T0, 9.0, slurm_job_id=job) for job in ("77", "unknown")
    ]
    batch = read_metrics(metrics_request(points, "n1"))
    (stream,) = batch.streams.values()
    assert (json.loads(stream["options"])["job"], len(batch.facts[NCCL_LINES][0])) == ("77", 1)


def test_a_sum_over_ports_is_refused(tmp_path):
    reply = prometheus_reply([(T0, 4)], f"node_infiniband_{SYMBOLS}")
    with pytest.raises(InputError, match="names no device"):
        read(write(tmp_path / "reply", json.dumps(reply)))


def test_stored_counters_support_a_verdict_on_their_host_and_start_none(tmp_path):
    write(tmp_path / "ports", series(SYMBOLS, "n1", 0, 40, 90) + series(SYMBOLS, "n0", 0, 3, 3))
    write(tmp_path / "nccl.log", "".join(map(init_line, range(4))))
    for rank in range(4):
        entries = [recorder_entry("0", n, T0 + 10 * n, finished=n < 9) for n in range(10)]
        write_dump(tmp_path / f"trace_{rank}", {"0": range(4)}, entries[: 9 if rank == 3 else 10])
    (hang,) = only_job(tmp_path)["findings"]
    assert (hang["ranks"], hang["hosts"]) == ([3], ["n1"])
    assert says(hang, "Port mlx5_0/1 of n1 counted 90 symbol errors")
