"""Kubernetes' objects as people save them."""

import json

import pytest
import yaml
from scheduler_samples import T0, at, condition, listed, node, pod, pod_spec, pytorch_job
from scheduler_support import Files

from flopledger.core.errors import InputError
from flopledger.core.results import Cause

JOB = "ml/llm-abcdef01"
PODS = [pod("w-0", "a", 10, 500), pod("w-1", "b", 10, 500)]


def lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


@pytest.mark.parametrize(
    "text",
    [
        listed(*PODS),
        yaml.safe_dump(json.loads(listed(*PODS))).replace("'2026", "2026").replace("Z'", "Z"),
        yaml.safe_dump_all(PODS),
        "".join(json.dumps(one, indent=2) + "\n" for one in PODS),
        lines(*({"type": "MODIFIED", "object": one} for one in PODS)),
        json.dumps({"kind": "PodList", "items": [one | {"kind": None} for one in PODS]}),
    ],
    ids=["list", "bare times", "documents", "watch", "watch events", "api"],
)
def test_layouts(tmp_path, text):
    files = Files(tmp_path, text)
    assert (files.held, files.warnings) == ({JOB: [("COMPLETED", 16, 490)]}, [])


def test_a_running_pod_lasts_to_the_files_latest_time(tmp_path):
    files = Files(tmp_path, listed(pod("w-0", "a"), node("a", seen_s=1010)))
    assert files.held == {JOB: [("RUNNING", 8, 1000)]}


def test_an_owner_stands_in_for_its_pods_until_they_are_known(tmp_path):
    owner = listed(pytorch_job(condition("Succeeded", 600), start_s=5))
    alone = Files(tmp_path, owner)
    assert alone.held == {JOB: [("COMPLETED", 16, 595)]}
    assert "No pod of this job" in alone.attempt.notes[0]
    assert Files(tmp_path, owner, listed(*PODS)).held == {JOB: [("COMPLETED", 16, 490)]}


def test_an_owner_whose_pods_wait_holds_nothing(tmp_path):
    assert Files(tmp_path, listed(pytorch_job(condition("Created", 0)))).held == {JOB: []}


def test_a_jobset_multiplies_its_levels(tmp_path):
    job = {"spec": {"parallelism": 4, "completions": 3, "template": {"spec": pod_spec(2)}}}
    jobset = pytorch_job(condition("Suspended", 40, status="False"), condition("Completed", 100))
    del jobset["status"]["startTime"]
    jobset |= {"kind": "JobSet", "spec": {"replicatedJobs": [{"replicas": 2, "template": job}]}}
    assert Files(tmp_path, listed(jobset)).held == {JOB: [("COMPLETED", 12, 60)]}


def test_snapshots_keep_a_suspension_that_resuming_overwrites(tmp_path):
    snapshots = (
        pytorch_job(condition("Running", 12)),
        pytorch_job(condition("Running", 100, status="False"), condition("Suspended", 100)),
        pytorch_job(condition("Succeeded", 900), start_s=500),
    )
    held = Files(tmp_path, lines(*snapshots)).held
    assert held == {JOB: [("PREEMPTED", 16, 90), ("COMPLETED", 16, 400)]}


def test_a_pod_that_was_replaced_between_snapshots_is_not_counted_beside_its_successor(tmp_path):
    first, second = listed(pod("w-0", "a"), node("a", 110)), listed(pod("w-0", "b", 900, 1000))
    assert Files(tmp_path, first, second).held == {JOB: [(None, 8, 100), ("COMPLETED", 8, 100)]}


@pytest.mark.parametrize(
    ("how", "cause", "detail"),
    [
        ({"exit": (137, "OOMKilled")}, Cause.OUT_OF_MEMORY, "OOMKilled"),
        ({"exit": (139, "Error")}, Cause.CRASH, "exit code 139 (SIGSEGV)"),
        *(
            (
                {"exit": (143, "Error"), "conditions": [condition("DisruptionTarget", 90, why)]},
                cause,
                why,
            )
            for why, cause in (
                ("PreemptionByScheduler", Cause.PREEMPTED),
                ("EvictionByEvictionAPI", Cause.PREEMPTED),
                ("DeletionByPodGC", Cause.NODE_FAILURE),
            )
        ),
    ],
)
def test_what_a_pod_says_of_its_ending(tmp_path, how, cause, detail):
    victim = pod("w-1", "b", 10, 130, exit=(1, "Error"))
    attempt = Files(tmp_path, listed(pod("w-0", "a", 10, 100, **how), victim)).attempt
    assert [(sign.cause, sign.detail) for sign in attempt.signs] == [(cause, detail)]
    assert attempt.failed_node == ("a" if cause is Cause.NODE_FAILURE else None)


def test_nodes_give_outages_and_their_own_gpus(tmp_path):
    sliced = node("b", **{"nvidia.com/gpu.count": "2"})
    files = Files(tmp_path, listed(node("a", ready=("Unknown", 700)), sliced))
    assert files.node_events("node_down", T0) == [("a", "NotReady", 700)]
    assert ("b", "NotReady", 1000) in files.node_events("node_up", T0)
    assert [files.places.locate(name).gpus for name in "ab"] == [8, 2]


def test_an_event_with_only_an_event_time_places_its_pod(tmp_path):
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": "e", "namespace": "ml"}}
    event |= {"firstTimestamp": None, "lastTimestamp": None, "eventTime": at(10, ".000001Z")}
    event |= {"involvedObject": {"kind": "Pod", "name": "w-0"}, "reason": "Scheduled"}
    event["message"] = "Successfully assigned ml/w-0 to gpu-7"
    assert Files(tmp_path, listed(event)).places.locate("w-0").kubernetes_node == "gpu-7"


def test_what_is_not_counted_is_said(tmp_path):
    sliced = pod("s", "a")
    sliced["spec"]["containers"][0]["resources"]["limits"] = {"nvidia.com/mig-1g.10gb": 1}
    odd, ray = pod("x", "a", creationTimestamp="soon"), pytorch_job() | {"kind": "RayJob"}
    files = Files(tmp_path, listed(*PODS, sliced, odd, ray))
    assert files.held == {JOB: [("COMPLETED", 16, 490)]}
    for part, warning in zip(("object 4: Pod x", "slices", "RayJob"), files.warnings, strict=True):
        assert part in warning


def test_a_manifest_is_refused_with_the_remedy(tmp_path):
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": pod_spec()}
    with pytest.raises(InputError, match="kubectl get"):
        Files(tmp_path, yaml.safe_dump(manifest))


def test_yaml_that_holds_itself_is_refused(tmp_path):
    with pytest.raises(InputError, match="aliases"):
        Files(tmp_path, "apiVersion: v1\nkind: List\nitems: &all\n- *all\n")
