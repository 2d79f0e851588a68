"""The map from files to findings and views."""

import json

from scheduler_samples import T0, at, controller_node, listed, node, pod

from flopledger.simulator import files, lifecycle, recording, scenarios

from support import run, write


def rows(store, query):
    result = run("sql", query, "--format", "jsonl", "--store", store)
    assert result.exit_code == 0, result.stderr
    return [tuple(json.loads(line).values()) for line in result.stdout.splitlines()]


def test_a_slow_rank_in_a_pod_names_the_node_once_the_pods_are_known(tmp_path, store):
    simulated = lifecycle.simulate(scenarios.scenario(2, 16, "slow_rank", 0.3, layout="dp"))
    files.write_files(simulated, tmp_path / "traces", recording.Recording(("inspector",)))
    run("import", tmp_path / "traces", "--store", store)
    query = "SELECT ranks[1], hosts, action FROM findings WHERE kind = 'slow_rank'"
    ((rank, (name,), action),) = rows(store, query)
    assert ("no drain command" in action, "kubectl cordon" in action) == (True, False)

    ((first_s,),) = rows(store, "SELECT toUnixTimestamp(min(start)) FROM ranks")
    placed = pod(name, "metal-7", first_s - T0 - 60)
    placed["spec"]["containers"][0]["resources"] = {}
    placed["spec"]["resourceClaims"] = [{"name": "gpus"}]
    saved = listed(placed, node("metal-7", **{"example.com/rack": "r3"}))
    run("import", write(tmp_path / "cluster" / "saved", saved), "--store", store)
    ((_, hosts, action),) = rows(store, query)
    assert (hosts, "`kubectl cordon metal-7`" in action) == (["metal-7"], True)
    assert rows(store, f"SELECT host, pod, rack FROM ranks WHERE rank = {rank}") == [
        ("metal-7", f"ml/{name}", "r3")
    ]
    assert rows(store, "SELECT name, host FROM places WHERE kind = 'pod'") == [
        (f"ml/{name}", "metal-7")
    ]


def test_snapshots_of_nodes_give_outages_in_any_order(tmp_path, store):
    snapshots = (
        controller_node("n1", seen_s=900),
        controller_node("n1", "DOWN", "rma", 500, seen_s=0),
        f"REASON USER TIMESTAMP NODELIST\nxid 79 root {at(100, '')} n1\n",
    )
    run(
        "import",
        *(write(tmp_path / "saved" / str(n), s) for n, s in enumerate(snapshots)),
        "--store",
        store,
    )
    outages = rows(store, "SELECT reason, down_s FROM node_outages ORDER BY start")
    assert outages == [("xid 79", 399), ("rma", 400)]
    assert rows(store, "SELECT host, gpus, gpu_model, down_since FROM nodes") == [
        ("n1", 8, "h100", None)
    ]
