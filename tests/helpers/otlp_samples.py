"""A small request of each kind that the receiver reads, and ways to spoil one."""

import json
from contextlib import suppress

from damage import damaged, spoil
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from flopledger.ingest.formats import line_formats

from live import attributes, events_request, line_records, logs_request, metrics_request, point
from samples import TEXT_SAMPLES
from support import T0, event, steps

_FEEDS = {
    **dict.fromkeys((found.name for found in line_formats()), "trainer"),
    "nccl_log": "trainer",
    "kernel_log": "kernel_log",
    "sdk": "sdk",
    "nccl_inspector": "nccl_inspector",
}


def lines_request(name, text):
    feed = {"flopledger.format": _FEEDS[name]}
    return logs_request(line_records("/run/log", text.splitlines(), T0 + 900, **feed), "n1")


def _value(plain):
    if isinstance(plain, dict):
        return {
            "kvlistValue": {"values": [{"key": k, "value": _value(v)} for k, v in plain.items()]}
        }
    if isinstance(plain, list):
        return {"arrayValue": {"values": list(map(_value, plain))}}
    if isinstance(plain, int) and abs(plain) >= 2**63:
        return {"doubleValue": float(plain)}
    kinds = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}
    return {} if plain is None else {kinds[type(plain)]: plain}


def objects_request(items):
    watched = attributes({"k8s.resource.name": "pods"})
    seen = {"observedTimeUnixNano": (T0 + 900) * 10**9, "attributes": watched}
    return logs_request([seen | {"body": _value(item)} for item in items])


def _spans_request():
    times = {"startTimeUnixNano": T0 * 10**9, "endTimeUnixNano": (T0 + 9) * 10**9}
    own = attributes({"flopledger.job": "j", "flopledger.step": 1})
    spans = [{"name": "step", "attributes": own, **times}]
    document = {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}
    return json_format.ParseDict(document, ExportTraceServiceRequest())


def _objects():
    return json.loads(TEXT_SAMPLES["kubernetes"])["items"]


_POINTS = [
    point("DCGM_FI_DEV_GPU_UTIL", T0, 50, UUID="GPU-a", gpu="0", pod="one", namespace="ml"),
    point("DCGM_FI_PROF_SM_ACTIVE", T0, 0.5, gpu="1", GPU_I_ID="1", GPU_I_PROFILE="3g.40gb"),
    point("DCGM_EXP_XID_ERRORS_COUNT", T0, 2, gpu="1", xid="79"),
    point("node_infiniband_symbol_error_total", T0, 3, device="mlx5_0", port="1"),
    point("nccl_bus_bandwidth_gbs", T0, 400, gpu="GPU0", nranks="2", message_size="4-5GB"),
    point("up", T0, 1),
]
_EVENTS = [
    event("start", 0, gpus=8, hosts="n[1-2]", gpu_indices="n[1-2]:0-3", tz="UTC"),
    *steps(1, 2, 5, loss=2.5),
    event("place", 0, kind="slurm_node", gpus=8) | {"name": "n1"},
]
REQUESTS = {
    **{name: ("logs", lines_request(name, TEXT_SAMPLES[name])) for name in _FEEDS},
    "events": ("logs", events_request(_EVENTS)),
    "objects": ("logs", objects_request(_objects())),
    "metrics": ("metrics", metrics_request(_POINTS, "n1")),
    "spans": ("spans", _spans_request()),
}
"""By name, the signal and the request."""


def damaged_body(name, chance):
    """In what it carries, in its fields or on the wire."""
    request, how = REQUESTS[name][1], chance.random()
    try:
        if how < 0.5 and name in _FEEDS:
            text = damaged(TEXT_SAMPLES[name].encode(), chance).decode(errors="replace")
            return lines_request(name, text).SerializeToString()
        if how < 0.7 and name == "objects":
            return objects_request(spoil(_objects(), chance)).SerializeToString()
        for _ in range(5 * (how < 0.8)):
            document = spoil(json_format.MessageToDict(request), chance)
            with suppress(json_format.ParseError, SystemError):  # the latter at a lone surrogate
                return json_format.ParseDict(document, type(request)()).SerializeToString()
    except (json_format.ParseError, UnicodeError):
        pass  # protobuf cannot carry that value
    body = bytearray(request.SerializeToString())
    for _ in range(chance.randrange(1, 4)):
        body[chance.randrange(len(body))] = chance.choice((0, 1, 0x7F, 0xFF, chance.randrange(256)))
    return bytes(body)
