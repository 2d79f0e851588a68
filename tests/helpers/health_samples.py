"""Kernel lines, telemetry and the output of active checks, as their tools write them."""

import json
from datetime import UTC, datetime

T0 = 1_780_000_000
SIZES = [2**n for n in range(24, 32)]


def xid(at_s, code, host="n1", bus="9b", text="pid=7, name=python, a message"):
    stamp = datetime.fromtimestamp(T0 + at_s, UTC).isoformat()
    return f"{stamp} {host} kernel: NVRM: Xid (PCI:0000:{bus}:00): {code}, {text}\n"


def nccl_run(hosts, gb_per_s=200, test="all_reduce", *, error=None, wrong=0, pid=100, tag=""):
    lines = [f"# Collective test starting: {test}_perf"] if test else []
    lines += [
        f"# nThread 1 nGpus 1 minBytes {SIZES[0]} maxBytes {SIZES[-1]} step: 2(factor) "
        "warmup iters: 5 iters: 20 agg iters: 1 validation: 1 graph: 0",
        "# Using devices",
        *(
            f"#  Rank {rank:2} Group  0 Pid {pid + rank} on {host:>9} device  0 [0000:1b:00] H100"
            for rank, host in enumerate(hosts)
        ),
        "#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong",
    ]
    speeds = gb_per_s if isinstance(gb_per_s, list) else [gb_per_s] * len(SIZES)
    for size, speed in zip([] if error else SIZES, speeds, strict=False):
        result = f"  {size / speed / 1e3:7.1f}  {speed:6.2f}  {speed:6.2f}  {wrong:6}"
        lines.append(f"{size:12}  {size // 4:12}     float     sum      -1{result}{result}")
    ending = [
        f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}",
        f"# Avg bus bandwidth    : {sum(speeds) / len(speeds)}",
    ]
    return "".join(f"{tag}{line}\n" for line in lines + ([error] if error else ending))


def _gigaflops(gpu, figure):
    return f"GPU {gpu} calculated at approximately {figure:.2f} gigaflops during this test"


def diag_4(warnings=None, gigaflops=(50_000,) * 4, **beside):
    """`warnings` gives a GPU's error id, severity and message."""
    results = []
    for gpu, figure in enumerate(gigaflops):
        result = {"entity_group": "GPU", "entity_group_id": 1, "entity_id": gpu, "status": "Pass"}
        if warning := (warnings or {}).get(gpu):
            stated = dict(zip(("error_id", "error_severity", "warning"), warning, strict=True))
            result |= {"status": "Fail", "warnings": [stated]}
        results.append(result | {"info": [_gigaflops(gpu, figure)]})
    summary = {"status": "Fail" if warnings else "Pass"}
    tests = [{"name": "diagnostic", "results": results, "test_summary": summary}]
    entities = [{"device_id": "2330", "entity_id": gpu} for gpu in range(len(gigaflops))]
    document = {
        "DCGM Diagnostic": {"test_categories": [{"category": "Hardware", "tests": tests}]},
        "entity_groups": [{"entities": entities, "entity_group": "GPU", "entity_group_id": 1}],
        "metadata": {"version": "4.2.3"},
    }
    return json.dumps(document | beside, indent="\t", separators=(",", " : ")) + "\n"


def diag_before_4(results, name="GPU Memory"):
    tests = [{"name": name, "results": results}]
    categories = [{"category": "Hardware", "tests": tests}]
    return json.dumps({"DCGM GPU Diagnostic": {"test_categories": categories}}, indent=1)
