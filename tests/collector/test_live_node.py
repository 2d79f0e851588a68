from urllib.request import urlopen

from flopledger.simulator.live_node import SLOW_RANK, Node, exporter

from support import T0, blamed, only_job, report, write


def test_only_the_slow_job_is_blamed(tmp_path):
    node = Node(tmp_path)
    node.play(node.plan(T0, 40, slow=True, start_s=T0))
    node.play(node.plan(T0 + 900, 40, slow=False, start_s=T0 + 900))
    slow, healthy = (only_job(folder, "--gpu", "H100") for folder in sorted(tmp_path.iterdir()))
    assert (blamed(slow, "slow_rank"), blamed(healthy, "slow_rank")) == ([SLOW_RANK], [])
    assert slow["steps"] == 40
    assert 0.2 < slow["mfu"] < healthy["mfu"] < 0.6


def test_only_its_own_old_jobs_are_deleted(tmp_path):
    node = Node(tmp_path)
    notes = write(tmp_path / "simulated-notes" / "keep.txt", "")
    for n in range(6):
        node.play(node.plan(T0 + n, 1, slow=False, start_s=T0))
    node.forget_old_jobs()
    assert sorted(tmp_path.iterdir()) == [
        *(tmp_path / f"simulated-{T0 + n}" for n in range(2, 6)),
        notes.parent,
    ]


def test_its_page_is_read_as_eight_gpus(tmp_path):
    with exporter(Node(tmp_path), "127.0.0.1", 0) as server:
        with urlopen(f"http://127.0.0.1:{server.server_port}/metrics") as response:
            page = write(tmp_path / "page.prom", response.read().decode())
        server.shutdown()
    assert [gpu["index"] for gpu in report(page)["gpus"]] == list(range(8))
