"""The agent, under its shipped role, between a real API server and a real service.

The Job controller is real too. The test stands in for the scheduler and the kubelet.
"""

import os
import shutil
import time
from datetime import UTC, datetime

import pytest
from scheduler_support import Files

from flopledger.ingest.agent.kubernetes_api import KINDS, Api

from agent_support import agent_command, agent_once
from daemons import daemon, program, wait_for
from kubernetes_server import api_server
from live import Service
from support import ROOT

pytestmark = pytest.mark.system

PODS = "/api/v1/namespaces/default/pods"
CONTAINER = {"name": "main", "image": "trainer", "resources": {"limits": {"nvidia.com/gpu": 8}}}
TEMPLATE = {"spec": {"restartPolicy": "Never", "containers": [CONTAINER]}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as api:
        for name in ("namespace.yaml", "agent.yaml"):
            applied = api.kubectl("apply", "-f", ROOT / "deploy" / "kubernetes" / name)
            assert applied.returncode == 0, applied.stderr
        for node in ("a", "b", "c"):
            metadata = {"name": node, "labels": {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}}
            api.call("POST", "/api/v1/nodes", {"metadata": metadata})
        manager = [program("kube-controller-manager", "install-kubernetes"), "--secure-port=0"]
        manager += [f"--kubeconfig={api.kubeconfig()}", "--controllers=job", "--leader-elect=false"]
        with daemon(manager, api.folder / "manager.log"):
            yield api


@pytest.fixture(scope="module")
def token(server):
    return server.token_of("flopledger", "flopledger-agent")


def now():
    return f"{datetime.now(UTC):%FT%TZ}"


def epoch_s(text):
    return datetime.fromisoformat(text).timestamp()


def place(server, *nodes):
    """Bind that many waiting pods. Gives each one's name, and when it was placed."""

    def waiting():
        pods = [pod for pod in server.call("GET", PODS)["items"] if "nodeName" not in pod["spec"]]
        return [pod["metadata"]["name"] for pod in pods] if len(pods) == len(nodes) else None

    placed = {}
    for name, node in zip(wait_for("new pods", waiting), nodes, strict=True):
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": node}}
        server.call("POST", f"{PODS}/{name}/binding", binding)
        pod = server.call("PATCH", f"{PODS}/{name}/status", {"status": {"phase": "Running"}})
        placed[name] = epoch_s(pod["status"]["conditions"][0]["lastTransitionTime"])
    time.sleep(1.1)  # its times are whole seconds
    return placed


def finish(server, name, phase):
    ended = {"exitCode": 0 if phase == "Succeeded" else 143, "finishedAt": now()}
    status = {"name": "main", "image": "trainer", "state": {"terminated": ended}}
    server.call(
        "PATCH",
        f"{PODS}/{name}/status",
        {"status": {"phase": phase, "containerStatuses": [status]}},
    )
    return epoch_s(ended["finishedAt"])


def remove(server, name):
    server.call("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})
    wait_for("the pod to go", lambda: server.request("GET", f"{PODS}/{name}").status_code == 404)


def test_the_role_can_only_read(server, token):
    assert server.request("GET", PODS, token=token).status_code == 200
    for method, path in (
        ("DELETE", PODS),
        ("PATCH", "/api/v1/nodes/a"),
        ("GET", "/api/v1/secrets"),
    ):
        assert server.request(method, path, {}, token).status_code == 403


def test_an_evicted_pod_makes_a_second_attempt_and_a_replay_no_third(
    server, token, store, tmp_path
):
    flags = ("--no-slurm", "--kubeconfig", server.kubeconfig(token))
    state_dir, before_dir = tmp_path / "agent", tmp_path / "before"
    with Service(store) as service:
        agent_once(service, state_dir, *flags)
        shutil.copytree(state_dir, before_dir)
        spec = {
            "parallelism": 2,
            "completions": 2,
            "completionMode": "Indexed",
            "template": TEMPLATE,
        }
        spec["podReplacementPolicy"] = "Failed"
        metadata = {"name": "llm", "annotations": {"flopledger.team": "vision"}}
        jobs_path = "/apis/batch/v1/namespaces/default/jobs"
        created = server.call("POST", jobs_path, {"metadata": metadata, "spec": spec})
        starts_s = place(server, "a", "b")
        survivor, victim = starts_s
        agent_once(service, state_dir, *flags)
        assert service.rows("SELECT state, gpus, attempts FROM jobs") == [
            {"state": "RUNNING", "gpus": 16, "attempts": 1}
        ]

        # The pod comes to its end and is gone while the agent is not running.
        server.call("PATCH", "/api/v1/nodes/b", {"spec": {"unschedulable": True}})
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": victim}}
        server.call("POST", f"{PODS}/{victim}/eviction", eviction)
        ends_s = [finish(server, victim, "Failed")]
        remove(server, victim)
        (replacement,) = placed = place(server, "c")
        server.call("PATCH", "/api/v1/nodes/b", {"spec": {"unschedulable": False}})

        command = agent_command(service, state_dir, "--poll-interval-s=0.5", *flags)
        with daemon(command, tmp_path / "agent.log", os.environ):
            ends_s += [finish(server, name, "Succeeded") for name in (survivor, replacement)]
            wait_for(
                "the end", lambda: service.rows("SELECT 1 FROM jobs WHERE state = 'COMPLETED'")
            )

        def results():
            return (
                service.rows("SELECT job_id, team, attempts, gpu_hours, gpu_model FROM jobs"),
                service.rows(
                    "SELECT state, gpus, arraySort(hosts) AS on FROM attempts ORDER BY attempt"
                ),
            )

        (job,), attempts = first = results()
        held_s = sum(ends_s) - sum((starts_s | placed).values())
        assert job["job_id"] == f"default/llm-{created['metadata']['uid'][:8]}"
        assert (job["team"], job["gpu_hours"]) == ("vision", pytest.approx(8 * held_s / 3600))
        assert "H100" in job["gpu_model"]
        assert attempts == [
            {"state": "EVICTED", "gpus": 16, "on": ["a", "b"]},
            {"state": "COMPLETED", "gpus": 16, "on": ["a", "c"]},
        ]
        nodes = service.rows(
            "SELECT event, hosts FROM job_events FINAL WHERE job = '' ORDER BY time"
        )
        assert nodes == [{"event": name, "hosts": "b"} for name in ("node_down", "node_up")]

        # What kubectl saves now is the two pods that are left, each on its node.
        for style in ("json", "yaml"):
            saved = server.kubectl("get", "nodes,jobs,pods", "-A", "-o", style).stdout
            files = Files(tmp_path, saved)
            ((name, ((state, gpus, seconds),)),) = files.held.items()
            left_s = sum(ends_s[1:]) - starts_s[survivor] - placed[replacement]
            assert (name, state, gpus * seconds) == (job["job_id"], "COMPLETED", 8 * left_s)
            assert files.places.locate(replacement).kubernetes_node == "c"
        stays = service.rows("SELECT DISTINCT host FROM places WHERE kind = 'pod' AND end > start")
        assert sorted(stay["host"] for stay in stays) == ["a", "b", "c"]

        # The whole watch again from an old place, and then a list with no place at all.
        for folder in (before_dir, tmp_path / "afresh"):
            agent_once(service, folder, *flags)
            assert results() == first


def define(server, kind):
    """A custom kind under its real name, with no schema and no controller."""
    plural, api = KINDS[kind][:2]
    _, group, version = api.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    server.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    path = f"/{api}/namespaces/default/{plural}"
    wait_for(kind, lambda: server.request("GET", path).ok)

    def create(name, status=None, **metadata):
        body = {"apiVersion": f"{group}/{version}", "kind": kind, "status": status or {}}
        body |= {"metadata": {"name": name, **metadata}, "spec": {"any": [{"template": TEMPLATE}]}}
        uid = server.call("POST", path, body)["metadata"]["uid"]
        return {
            "apiVersion": body["apiVersion"],
            "kind": kind,
            "name": name,
            "uid": uid,
            "controller": True,
        }

    return create


@pytest.fixture(scope="module")
def create(server):
    return {kind: define(server, kind) for kind in ("JobSet", "PyTorchJob", "MPIJob", "Workload")}


def test_custom_owners_and_kueues_preemption(server, token, create, store, tmp_path):
    flags = ("--no-slurm", "--kubeconfig", server.kubeconfig(token))
    create["MPIJob"]("mpi")
    # An older JobSet does not label its pods with its UID, so their Job has to be asked.
    part = {"metadata": {"name": "set-0", "ownerReferences": [create["JobSet"]("set")]}}
    server.call(
        "POST", "/apis/batch/v1/namespaces/default/jobs", part | {"spec": {"template": TEMPLATE}}
    )
    place(server, "a")
    owned = {"ownerReferences": [create["PyTorchJob"]("torch")]}
    server.call("POST", PODS, {"metadata": {"name": "torch-0", **owned}, **TEMPLATE})
    place(server, "b")
    with Service(store) as service:
        agent_once(service, tmp_path / "agent", *flags)
        evicted = {
            "type": "Evicted",
            "status": "True",
            "reason": "Preempted",
            "lastTransitionTime": now(),
        }
        create["Workload"]("torch", {"conditions": [evicted]}, **owned)
        remove(server, "torch-0")
        agent_once(service, tmp_path / "agent", *flags)
        rows = service.rows(
            "SELECT job_id, state, attempts FROM jobs WHERE job_id NOT LIKE '%llm%'"
        )
    assert sorted((row["job_id"][:-9], row["state"], row["attempts"]) for row in rows) == [
        ("default/mpi", "PENDING", 0),
        ("default/set", "RUNNING", 1),
        ("default/torch", "PREEMPTED", 1),
    ]


def test_a_place_that_the_server_has_forgotten_leads_to_a_list(server, token, create):
    # Its memory of a custom kind begins when that kind was defined.
    assert Api(server.kubeconfig(token), None).changes("JobSet", "1").is_everything
