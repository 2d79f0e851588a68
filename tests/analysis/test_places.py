"""The map of who is where, and the commands that it allows."""

import json
import re
import shlex

import pytest
from scheduler_samples import T0, at, controller_job, controller_node, listed, node, pod, pod_spec
from scheduler_support import Files

from flopledger.core.facts import SPANS, STREAMS
from flopledger.core.places import Place, Places
from flopledger.core.remedies import describe, take_out

from support import ROOT


def us(seconds):
    return (T0 + seconds) * 10**6


def commands(*places):
    return re.findall(
        r"`((?:sbatch|scontrol update|kubectl cordon) [^`]*)`", take_out(places, "slow")
    )


def test_a_pods_name_means_the_node_that_it_had_then(tmp_path):
    stays = pod("w-0", "a.eu.internal", 10, 1000), pod("w-0", "b", 5000)
    places = Files(
        tmp_path, listed(*stays, node("b", **{"topology.kubernetes.io/rack": "r2"}))
    ).places
    assert commands(places.locate("w-0", us(500))) == ["kubectl cordon a.eu.internal"]
    assert describe(places.locate("w-0", us(6000))) == "b (pod ml/w-0, rack r2)"
    between = places.locate("w-0", us(3000))
    assert (commands(between), "no drain command for the pod" in take_out([between], "")) == (
        [],
        True,
    )


def test_pods_of_one_name_in_two_namespaces_allow_no_command(tmp_path):
    twins = pod("w-0", "a"), pod("w-0", "b", uid="other", namespace="vision")
    place = Files(tmp_path, listed(*twins)).places.locate("w-0", us(50))
    assert (commands(place), place.host, "several nodes" in place.gap) == ([], "w-0", True)


def test_a_name_that_no_scheduler_knows_gets_no_command(tmp_path):
    place = Files(tmp_path, "host,rack\nm1,r1\n").places.locate("m1")
    assert (place.rack, commands(place)) == ("r1", [])
    assert "no drain command" in take_out([place], "slow")


def test_a_slurm_node_that_is_a_pod_is_drained_by_slurms_name(tmp_path):
    worker = pod("slurm-worker-0", "metal-7")
    worker["spec"] |= pod_spec(name="slurmd") | {"hostname": "n1"}
    files = Files(tmp_path, listed(worker), controller_job())
    assert (list(files.held), files.attempt.hosts) == (["7"], ["metal-7", "n2"])
    assert files.attempt.gpu_indices == {"metal-7": {0, 3}, "n2": {0, 3}}
    for name in ("n1", "metal-7"):
        assert commands(files.places.locate(name, us(50))) == [
            "sbatch --exclude=n1",
            "scontrol update NodeName=n1 State=DRAIN 'Reason=flopledger: slow'",
        ]


def test_a_host_name_leads_to_its_slurm_node(tmp_path):
    text = controller_node("n1").replace("NodeHostName=n1", "NodeHostName=ip-10-0-0-5")
    place = Files(tmp_path, text).places.locate("IP-10-0-0-5.internal")
    assert (place.host, place.slurm_node, place.gpus) == ("n1", "n1", 8)


def test_names_stay_one_word_and_one_node():
    odd = "a;b$(c)'"
    for place, word in (
        (Place(odd, odd, slurm_node=odd), f"NodeName={odd}"),
        (Place(odd, odd, kubernetes_node=odd), odd),
    ):
        assert word in shlex.split(commands(place)[-1])
    for many in ("ALL", "n[1-9]", "a,b"):
        assert commands(Place(many, many, slurm_node=many)) == []


TREE = {"switches": [{"switch": "s1", "nodes": "n[1-2]"}, {"switch": "top", "children": "s1"}]}
BLOCK = {"blocks": [{"block": "b1", "nodes": "n[1-4]"}]}


@pytest.mark.parametrize(
    "text",
    [
        "SwitchName=s1 Level=0 LinkSpeed=1 Nodes=n[1-2]\n"
        "SwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-4] Switches=s1,s2\n"
        "BlockName=b1 BlockIndex=0 Nodes=n[1-4] BlockSize=4\n",
        "# ours\nswitchname=s1 nodes=n[1-2] # row 3\nSwitchName=top Switches=s[1-2]\n"
        "BlockName=b1 Nodes=n[1-4]\nBlockSizes=4\n",
        json.dumps([{"topology": "t", "tree": TREE}, {"topology": "b", "block": BLOCK}]),
        "NodeName=DEFAULT Gres=gpu:8\nNodeName=n[1-2] Features=h100,switch=s1,nvlink_domain:b1\n"
        "NodeName=n3 Features=rackmount,clique=b1\n",
        "Host;Leaf Switch;NVLink domain\nn[1-2];s1;b1\nn3;;b1\n",
    ],
    ids=["scontrol", "topology.conf", "topology.yaml", "features", "inventory"],
)
def test_sources_of_the_topology(tmp_path, text):
    places = Files(tmp_path, text).places
    names = ["n1", "n2", "n3"]
    assert places.grouped(names, "switch") == {"s1": ["n1", "n2"], None: ["n3"]}
    assert places.grouped(names, "rack") == {None: names}
    assert places.grouped(names, "nvlink_domain") == {"b1": names}


def test_the_inventory_is_dated_and_outranks_features(tmp_path):
    moved = f"host,rack,since,until\nn1,r1,,{at(100)}\nn1,r2,{at(100)},\n"
    places = Files(tmp_path, moved, controller_node("n1", seen_s=0, features="rack9")).places
    assert [places.locate("n1", when).rack for when in (us(50), us(200), None)] == [
        "r1",
        "r2",
        "r2",
    ]


def test_an_edited_inventory_replaces_the_earlier_one(tmp_path):
    assert (
        Files(tmp_path, "host,rack\nn1,r9\n", "host,rack\nn1,r1\n").places.locate("n1").rack == "r1"
    )


def test_a_replaced_gpu_gives_way_to_its_successor(tmp_path):
    rows = f"m1,GPU-old,0,,{at(100)},n1\nm1,GPU-new,0,{at(100)},,n1\n"
    places = Files(tmp_path, "host,gpu_uuid,gpu_index,since,until,slurm_node\n" + rows).places
    assert [places.gpu_of("n1", us(s), index=0) for s in (50, 200)] == ["GPU-old", "GPU-new"]


def test_dcgm_labels_place_a_pod_and_its_gpu(tmp_path):
    def line(index, labels, host="gpu-7"):
        gpu = f'gpu="{index}",UUID="GPU-{host}-{index}",Hostname="{host}"'
        return f"DCGM_FI_DEV_GPU_UTIL{{{gpu},{labels}}} 90\n"

    page = line(0, 'pod=""') + line(3, 'namespace="ml",pod="w-0"')
    page += line(0, 'namespace="ml",pod="w-1"', host="dcgm-exporter-x4")
    places = Files(tmp_path, page).places
    assert commands(places.locate("w-0", us(0))) == ["kubectl cordon gpu-7"]
    # Inside the pod that GPU is number 0.
    assert places.gpu_of("w-0", us(0), index=0) == "GPU-gpu-7-3"
    assert commands(places.locate("w-1", us(0))) == []


def test_telemetry_of_a_pod_that_went_back_and_forth_allows_no_command(tmp_path):
    rows = (f"{at(n * 600)},{'ab'[n % 2]},0,ml,w-0,90\n" for n in range(4))
    table = "timestamp,Hostname,gpu,namespace,pod,DCGM_FI_DEV_GPU_UTIL\n" + "".join(rows)
    places = Files(tmp_path, table).places
    assert [commands(places.locate("w-0", us(s))) for s in (0, 1200, 1800)] == [
        ["kubectl cordon a"],
        [],
        ["kubectl cordon b"],
    ]


def test_the_manuals_inventory(tmp_path):
    table = re.search(r"```csv\n(.*?)```", (ROOT / "docs/schedulers.md").read_text(), re.DOTALL)[1]
    places = Files(tmp_path, table).places
    found = [places.locate("worker-6", us(days * 86_400)) for days in (-60, 0)]
    assert [(place.host, place.rack) for place in found] == [("metal-07", "r1"), ("metal-07", "r4")]


def test_a_nodes_collector_places_the_pod_whose_traces_it_sends():
    span = {"stream": 1, "source": "collectives", "host": "w-0", "start": us(0), "end": us(90)}
    facts = {
        SPANS: SPANS.from_rows([span]),
        STREAMS: STREAMS.from_rows([{"stream": 1, "host": "gpu-7"}]),
    }
    assert describe(Places.from_facts(facts).locate("w-0", us(50))) == "gpu-7 (host name w-0)"


def test_an_event_tables_host_can_be_excluded_but_not_drained(tmp_path):
    table = f"job,time,event,hosts,allocation\nj,{T0},start,n[1-2],j@1\n"
    assert commands(Files(tmp_path, table).places.locate("n2")) == ["sbatch --exclude=n2"]
