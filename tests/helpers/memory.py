"""Peak memory, whatever the tests before this one have used. Linux only."""

import re
import subprocess
import sys
from pathlib import Path

# A child's peak starts at its parent's, so a small process stands between them.
_LAUNCHER = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]),) * 2)
status = subprocess.call(sys.argv[2:], stdout=subprocess.DEVNULL)
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def peak_kib(pid="self"):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")


def run_capped(command, cpu_s):
    """Its exit status, its peak in KiB and its stderr."""
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, str(cpu_s), *command]
    done = subprocess.run(launcher, capture_output=True, text=True, check=True)
    return *map(int, done.stdout.split()), done.stderr
