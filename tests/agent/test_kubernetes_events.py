"""The traps in pods and their owners. tests/system/test_agent_kubernetes.py asks a real server."""

import json
from datetime import UTC, datetime

import pytest
from scheduler_samples import listed
from scheduler_support import Files

from flopledger.ingest.schedulers.kubernetes_objects import pod_gpus
from flopledger.ingest.schedulers.kubernetes_tracker import Changes, Tracker

from support import DATA, T0, needs_data, only_job, write_events

OWNER = {"apiVersion": "kubeflow.org/v1", "kind": "MPIJob", "name": "llm", "uid": "abcdef012345"}
OWNED = {"ownerReferences": [OWNER | {"controller": True}]}


def at(seconds):
    return f"{datetime.fromtimestamp(T0 + seconds, UTC):%FT%TZ}"


def condition(kind, at_s, reason="", status="True"):
    return {"type": kind, "status": status, "lastTransitionTime": at(at_s), "reason": reason}


def spec(name="main", **limits):
    return {
        "containers": [{"name": name, "resources": {"limits": limits or {"nvidia.com/gpu": "8"}}}]
    }


def pod(uid, start_s=10, end_s=None, phase="Succeeded", conditions=(), died_s=None, **metadata):
    container = {"name": "main", "state": {}, "lastState": {}}
    for key, time_s in (("state", end_s), ("lastState", died_s)):
        container[key] = {"terminated": {"finishedAt": at(time_s)}} if time_s else {}
    named = {"name": uid, "uid": uid, "namespace": "ml", "creationTimestamp": at(0)}
    return {
        "metadata": named | OWNED | metadata,
        "spec": spec() | {"nodeName": f"node-{uid}"},
        "status": {
            "phase": phase if end_s else "Pending",
            "conditions": [condition("PodScheduled", start_s), *conditions],
            "containerStatuses": [container],
        },
    }


def owner(*conditions):
    return {
        "metadata": OWNER | {"namespace": "ml", "creationTimestamp": at(0)},
        "spec": {"mpiReplicaSpecs": {"Worker": {"template": {"spec": spec()}}}},
        "status": {"conditions": list(conditions)},
    }


class Feed:
    def __init__(self, folder):
        self.folder, self.place, self.events = folder, {}, []

    def send(self, kind, *items, now_s=5000, deleted=False, listed=False, heard_s=0):
        self.place = json.loads(json.dumps(self.place))  # as after a restart
        tracker = Tracker(self.place, None, "k", T0 + now_s)
        tracker.apply(kind, Changes([(item, deleted) for item in items], "1", listed), T0 + heard_s)
        self.events += tracker.events
        self.faults = tracker.faults
        return tracker.events

    def job(self):
        job = only_job(write_events(self.folder / "events.jsonl", self.events))
        return job["state"], job["attempts"], round((job["gpu_hours"] or 0) * 3600)


@pytest.fixture
def feed(tmp_path):
    return Feed(tmp_path)


def test_pods_placed_and_ended_at_different_times_sum_exactly(feed):
    feed.send("Pod", pod("a", 10, 1000), pod("b", 700, 1010))
    assert feed.job() == ("COMPLETED", 1, 8 * (990 + 310))


def test_a_replaced_pod_begins_an_attempt_and_replays_add_none(feed):
    evicted = [condition("DisruptionTarget", 95, "EvictionByEvictionAPI")]
    pods = [pod("a", 10, 1000), pod("b", 10, 100, "Failed", evicted), pod("c", 400, 1000)]
    sent = feed.send("Pod", *pods)
    assert feed.send("Pod", *pods, listed=True) == []
    feed.place = {}
    assert feed.send("Pod", *pods, now_s=9000, listed=True) == sent
    assert feed.job() == ("COMPLETED", 2, 8 * (990 + 90 + 600))


def test_a_gang_that_restarts_while_its_old_pods_terminate_is_two_attempts(feed):
    old = [pod("a", 10, 100, "Failed"), pod("b", 10, 130, "Failed")]
    feed.send("Pod", *old, pod("c", 105, 900), pod("d", 135, 900))
    assert feed.job() == ("COMPLETED", 2, 8 * (90 + 120 + 795 + 765))


def test_a_restart_in_place_is_an_attempt(feed):
    feed.send("Pod", pod("a", died_s=100), pod("b", died_s=103))
    feed.send("Pod", pod("a", 10, 900, died_s=100), pod("b", 10, 900, died_s=103))
    assert feed.job() == ("COMPLETED", 2, 16 * 890)


def test_a_pod_stuck_terminating_ends_at_its_deadline(feed):
    lost = [condition("DisruptionTarget", 300, "DeletionByTaintManager")]
    feed.send("Pod", pod("a", conditions=lost, deletionTimestamp=at(330)), now_s=301)
    assert "end" not in [event["event"] for event in feed.events]
    feed.send("Pod", now_s=9000)
    assert feed.job() == ("NODE_FAIL", 1, 8 * 320)


def test_a_pod_that_vanished_unseen_ends_when_last_seen(feed):
    feed.send("Pod", pod("a"))
    feed.send("Pod", listed=True, heard_s=210)
    assert feed.job() == (None, 1, 8 * 200)


@pytest.mark.parametrize(("verdict", "state"), [("Succeeded", "COMPLETED"), ("Failed", "FAILED")])
def test_the_owner_says_why_its_pods_were_deleted(feed, verdict, state):
    feed.send("Pod", pod("a", deletionTimestamp=at(110)), deleted=True)
    assert feed.job() == ("CANCELLED", 1, 800)
    feed.send("MPIJob", owner(condition(verdict, 108)))
    assert feed.job() == (state, 1, 800)


def test_kueue_says_that_deleted_pods_were_preempted(feed):
    feed.send("Pod", pod("a", deletionTimestamp=at(110)), deleted=True)
    workload = owner(condition("Evicted", 80, "Preempted"))
    workload["metadata"] |= OWNED | {"uid": "w", "name": "mpijob-llm"}
    feed.send("Workload", workload)
    assert feed.job() == ("PREEMPTED", 1, 800)


def test_a_queued_job_is_pending(feed):
    feed.send("MPIJob", owner())
    assert feed.job() == ("PENDING", 0, 0)


def test_jobs_of_one_name_are_told_apart_and_a_jobset_is_one(feed):
    again = {"ownerReferences": [OWNER | {"controller": True, "uid": "99999999"}]}
    jobset = {"jobset.sigs.k8s.io/jobset-name": "set", "jobset.sigs.k8s.io/jobset-uid": "12345678"}
    labels = {"flopledger.model": "llama3-8b", "flopledger/seq_len": "many"}
    events = feed.send(
        "Pod", pod("a"), pod("b", **again), pod("c", labels=jobset, annotations=labels)
    )
    assert {e["job"] for e in events} == {"ml/llm-abcdef01", "ml/llm-99999999", "ml/set-12345678"}
    assert (events[-1]["model"], "seq_len" in events[-1]) == ("llama3-8b", False)


def test_what_slurm_counts_is_left_to_slurm(feed):
    worker, placed = pod("a"), pod("b")
    worker["spec"] |= spec("slurmd")
    placed["spec"]["schedulerName"] = "slurm-bridge-scheduler"
    linked = pod("c", annotations={"slurm.coreweave.com/job-id": "7"})
    nodeset = pod("d", ownerReferences=[OWNER | {"kind": "NodeSet"}])
    assert feed.send("Pod", worker, placed, linked, nodeset) == []
    assert feed.place["Pod/a"]["worker"]["machine"] == "node-a"


def test_shares_of_a_gpu_are_not_gpus():
    assert pod_gpus(spec(**{"nvidia.com/gpu": 1, "nvidia.com/gpumem": "1024"})) == 1
    assert pod_gpus(spec() | {"initContainers": spec()["containers"]}) == 8


def test_an_init_container_runs_beside_the_sidecars_before_it():
    (init,), (sidecar,) = spec()["containers"], spec(**{"nvidia.com/gpu": 1})["containers"]
    sidecar["restartPolicy"] = "Always"
    assert pod_gpus({"initContainers": [sidecar, init]}) == 9
    assert pod_gpus({"initContainers": [init, sidecar]}) == 8


def test_an_odd_object_does_not_stop_the_rest(feed):
    assert len(feed.send("Pod", pod("a", creationTimestamp="soon"), pod("b"))) == 2
    assert "cannot read Pod a" in feed.faults[0]


@needs_data
def test_a_real_pending_pod_holds_its_gpu(feed):
    pods = json.loads((DATA / "jobs/k8s/openpai-podlist.json").read_text())["items"]
    pods = [one for one in pods if "spec" in one]  # the capture was edited, and one has none
    held = [p for p in pods if pod_gpus(p["spec"]) and p["spec"].get("nodeName")]
    starts = [event for event in feed.send("Pod", *pods) if event["event"] == "start"]
    assert "Pending" in [one["status"]["phase"] for one in held]
    assert [start["hosts"] for start in starts] == [one["spec"]["nodeName"] for one in held]


def made_by(kind, name):
    return {"ownerReferences": [OWNER | {"kind": kind, "name": name, "controller": True}]}


JOBSET = {"jobset.sigs.k8s.io/jobset-name": "llm", "jobset.sigs.k8s.io/jobset-uid": "12345678"}


@pytest.mark.parametrize(
    ("kind", "marks", "state"),
    [
        ("TrainJob", {"labels": JOBSET}, "PREEMPTED"),
        ("RayJob", made_by("RayCluster", "llm-x7k2p"), "PREEMPTED"),
        ("RayJob", made_by("RayCluster", "llm-raycluster-x7k2p"), "PREEMPTED"),
        ("AppWrapper", {"annotations": {"kueue.x-k8s.io/workload": "queued"}}, "PREEMPTED"),
        ("RayJob", made_by("RayCluster", "llm-2-x7k2p"), "CANCELLED"),
    ],
)
def test_a_preemption_reaches_pods_that_the_queued_object_does_not_own(
    tmp_path, kind, marks, state
):
    deleted = pod("a", deletionTimestamp=at(110), **marks)
    workload = owner(condition("Evicted", 80, "Preempted"))
    workload["metadata"] |= made_by(kind, "llm") | {"uid": "w", "name": "queued"}
    feed = Feed(tmp_path)
    feed.send("Pod", pod("a", **marks))
    feed.send("Workload", workload)
    feed.send("Pod", deleted, deleted=True)
    saved = Files(tmp_path, listed(workload | {"kind": "Workload"}, deleted | {"kind": "Pod"}))
    assert list(saved.held.values()) == [[(state, 8, 100)]]
    watched = Files(tmp_path, write_events(tmp_path / "events.jsonl", feed.events))
    assert watched.held == saved.held


@pytest.mark.parametrize(
    ("label", "model"),
    [
        ("nvidia.com/gpu.product", "NVIDIA-H100-80GB-HBM3"),
        ("cloud.google.com/gke-accelerator", "nvidia-h100-80gb"),
        ("amd.com/gpu.product-name", "AMD_Instinct_MI300X_OAM"),
    ],
)
def test_a_job_has_the_gpu_model_of_its_node_under_any_vendors_label(feed, label, model):
    feed.send("Node", {"metadata": {"name": "node-a", "labels": {label: model}}})
    feed.send("Pod", pod("a", 10, 1000))
    assert only_job(write_events(feed.folder / "events.jsonl", feed.events))["gpu_model"] == model
