"""The real collector, with ports.yaml, feeding a real `serve`."""

import pytest

from collector_node import Exporter, Node, append, http_server
from daemons import wait_for
from live import Service
from trace_samples import init_line, port_line

pytestmark = pytest.mark.system
TIMEOUT = (
    "[rank{0}]:[E ProcessGroupNCCL.cpp:563] [PG 0 Rank {0}] Process group watchdog thread "
    "terminated with exception: [Rank {0}] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=5, OpType=ALLREDUCE, Timeout(ms)=1000) ran for 1000 milliseconds\n"
)


def test_port_counters_and_watchdog_lines_reach_the_store_and_a_finding(tmp_path):
    page = "# TYPE node_infiniband_symbol_error_total counter\n" + port_line(
        "symbol_error_total", 7
    )
    ports, node = Exporter((page + "node_load1 3\n").encode()), Node(tmp_path, "n1")
    lines = [*map(init_line, range(4)), *map(TIMEOUT.format, range(3))]
    append(node.files / "job.n1.err", "".join(lines))
    with (
        Service(tmp_path / "store", "--roles=receiver,analysis,sql") as service,
        http_server(ports.answer) as address,
        node.collector(
            service.otlp_url, "ports.yaml", node_exporter=address, port_scrape_interval="1s"
        ),
    ):
        query = "SELECT DISTINCT host, device, counter, value FROM port_samples"
        (sample,) = wait_for("a port's sample", lambda: service.rows(query))
        (hang,) = wait_for("the hang", lambda: service.rows("SELECT kind, ranks FROM findings"))
    assert list(sample.values()) == ["n1", "mlx5_0", "symbol_error_total", 7]
    assert (hang["kind"], list(map(int, hang["ranks"]))) == ("hang", [3])
