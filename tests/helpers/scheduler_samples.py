"""Small records in the schedulers' own layouts."""

import json
from datetime import UTC, datetime

T0 = 1_780_000_000
OWNER = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "name": "llm", "uid": "abcdef0123"}


def at(seconds, zone="Z"):
    return f"{datetime.fromtimestamp(T0 + seconds, UTC):%FT%T}{zone}"


def condition(kind, at_s, reason="", status="True"):
    return {"type": kind, "status": status, "lastTransitionTime": at(at_s), "reason": reason}


def pod_spec(gpus=8, name="main"):
    return {"containers": [{"name": name, "resources": {"limits": {"nvidia.com/gpu": gpus}}}]}


def pod(name, node, start_s=10, end_s=None, *, conditions=(), exit=(0, "Completed"), **metadata):
    ended = {"finishedAt": at(end_s or 0), "exitCode": exit[0], "reason": exit[1]}
    state = {"terminated": ended} if end_s else {"running": {"startedAt": at(start_s + 5)}}
    named = {"name": name, "uid": f"{name}-{start_s}", "namespace": "ml"}
    owned = {"creationTimestamp": at(0), "ownerReferences": [OWNER | {"controller": True}]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": named | owned | metadata,
        "spec": pod_spec() | {"nodeName": node},
        "status": {
            "phase": ("Failed" if exit[0] else "Succeeded") if end_s else "Running",
            "conditions": [condition("PodScheduled", start_s), *conditions],
            "containerStatuses": [{"name": "main", "state": state}],
        },
    }


def pytorch_job(*conditions, start_s=10):
    workers = {"replicas": 2, "template": {"spec": pod_spec()}}
    return {
        "apiVersion": OWNER["apiVersion"],
        "kind": OWNER["kind"],
        "metadata": OWNER | {"namespace": "ml", "creationTimestamp": at(0)},
        "spec": {"pytorchReplicaSpecs": {"Worker": workers}},
        "status": {"startTime": at(start_s), "conditions": list(conditions), "replicaStatuses": {}},
    }


def node(name, seen_s=1000, ready=("True", 0), **labels):
    heard = condition("Ready", ready[1], status=ready[0]) | {"lastHeartbeatTime": at(seen_s)}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "creationTimestamp": at(-9000), "labels": labels},
        "status": {"capacity": {"nvidia.com/gpu": "8"}, "conditions": [heard]},
    }


def listed(*items):
    return json.dumps({"apiVersion": "v1", "items": items, "kind": "List"}, indent=1) + "\n"


def controller_job(job="7", state="RUNNING", name="train", gres="gpu:h100:2(IDX:0,3)", ids=""):
    return (
        f"JobId={job} {ids}JobName={name}\n   UserId=u1(1001) GroupId=u1(1001) MCS_label=N/A\n"
        f"   Priority=1 Nice=0 Account=nlp QOS=normal\n"
        f"   JobState={state} Reason=None Dependency=(null)\n   Restarts=0 ExitCode=0:0\n"
        "   RunTime=01:00:00 TimeLimit=1-00:00:00 TimeMin=N/A\n"
        f"   SubmitTime={at(0, '')} EligibleTime={at(0, '')}\n"
        f"   StartTime={at(10, '')} EndTime={at(86_410, '')} Deadline=N/A\n"
        "   NodeList=n[1-2]\n   NumNodes=2 NumCPUs=8 NumTasks=2\n   AllocTRES=cpu=8,node=2\n"
        f"     Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES={gres}\n   Command=/runs/a.sh\n\n"
    )


def controller_node(name, state="IDLE", reason="", since_s=0, seen_s=1000, features="h100"):
    signed = f"   Reason={reason} [root@{at(since_s, '')}]\n" if reason else ""
    return (
        f"NodeName={name} Arch=x86_64 CoresPerSocket=32\n   CPUAlloc=0 CPUTot=64 CPULoad=0.01\n"
        f"   AvailableFeatures={features}\n   Gres=gpu:h100:8(S:0-1)\n"
        f"   NodeAddr={name} NodeHostName={name} Version=24.05.3\n"
        f"   State={state} ThreadsPerCore=1 Weight=1\n   LastBusyTime={at(seen_s, '')}\n{signed}\n"
    )


def accounted_job(job=7, **changes):
    tres = [{"type": "gres", "name": "gpu", "count": 4}, {"type": "energy", "count": -2}]
    return {
        "job_id": job,
        "cluster": "c",
        "nodes": "n[1-2]",
        "state": {"current": ["COMPLETED"]},
        "time": {"submission": T0, "start": T0 + 10, "end": T0 + 7210, "elapsed": 7200},
        "tres": {"allocated": tres},
        "user": "u1",
    } | changes


SAMPLES = {
    "scontrol": controller_job() + controller_node("n1", "IDLE+DRAIN", "xid 79", 50),
    "sinfo": "REASON               USER      TIMESTAMP           NODELIST\n"
    + "".join(f"Kill task failed     root      {at(n, '')} n[{n}1-{n}2]\n" for n in (1, 2, 3)),
    "slurm_json": json.dumps({"jobs": [accounted_job(7), accounted_job(8)]}, indent=1) + "\n",
    "kubernetes": listed(
        node("a"), pod("w-0", "a", 10, 500), pytorch_job(condition("Running", 12))
    ),
    "inventory": "host,rack,gpus,slurm_node\n" + "".join(f"m{n},r1,8,n{n}\n" for n in range(4)),
}
