"""Run another program, never through a shell."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from flopledger.ingest.agent.state import AgentError


def output_of(
    command: Sequence[str], timeout_s: float, environment: Mapping[str, str] | None = None
) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout_s,
            env={
                name: value
                for name, value in (environment or os.environ).items()
                if not name.startswith("FLOPLEDGER_")  # its tokens are not for other programs
            },
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise AgentError(f"{command[0]} took longer than {timeout_s:.0f} s") from None
    except OSError as error:
        raise AgentError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip().splitlines()
        raise AgentError(f"{command[0]} failed: {said[-1][:300] if said else done.returncode!r}")
    return done.stdout.decode(errors="replace")
