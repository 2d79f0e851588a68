"""Read back what the agent has spooled."""

import gzip
import os
import subprocess

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from live import FLOPLEDGER


def take_records(state, heartbeats=False):
    """Empty the spool, and give each log record's body and attributes."""
    records = []
    while oldest := state.oldest():
        message = ExportLogsServiceRequest.FromString(gzip.decompress(oldest[1].body))
        for resource in message.resource_logs:
            for record in (r for scope in resource.scope_logs for r in scope.log_records):
                values = {
                    a.key: getattr(a.value, a.value.WhichOneof("value")) for a in record.attributes
                }
                records.append((record.body.string_value, values))
        state.delivered(oldest[0])
    return [record for record in records if heartbeats or "flopledger.heartbeat" not in record[1]]


def take_events(state):
    return [
        {key.removeprefix("flopledger."): value for key, value in attributes.items()}
        for _, attributes in take_records(state)
    ]


def agent_command(service, state_dir, *flags):
    flags = ["--endpoint", service.otlp_url, "--state-dir", state_dir, *flags]
    return [*FLOPLEDGER, "agent", *map(str, flags)]


def agent_once(service, state_dir, *flags, environment=(), status=0):
    """Run the real command, and give what it said."""
    done = subprocess.run(
        agent_command(service, state_dir, "--once", *flags),
        env=os.environ | {"FLOPLEDGER_WRITE_TOKEN": service.write_token or ""} | dict(environment),
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == status, done.stderr
    return done.stderr
