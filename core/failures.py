"""What the words of an error say about why a job died."""

import re

from flopledger.core.redaction import excerpt
from flopledger.core.results import Cause

# The first that matches decides, since `RuntimeError` or `NCCL error` can wrap any of the others.
_WORDS = {
    Cause.HARDWARE_ERROR: (
        r"uncorrectable (?:ECC|NVLink) error|cudaErrorECCUncorrectable|cudaErrorNvlinkUncorrectable"
        r"|fallen off the bus|GPU is lost|peer GPU memory over nvlink|HW Exception by GPU"
    ),
    Cause.OUT_OF_MEMORY: (
        r"(?:CUDA|HIP|XPU|NPU|[Ee]rror:|failure(?: \d+)?) '?out of memory|Out Of Memory"
        r"|MemoryError\b|oom[-_]kill|OOMKilled|std::bad_alloc"
        r"|RESOURCE_EXHAUSTED.{0,80}(?:memory|allocat)"
        r"|_STATUS_ALLOC_FAILED|can't allocate memory|Errno 12\]|[Ee]xceeded job memory limit"
    ),
    Cause.STORAGE_ERROR: (
        r"No space left on device|Disk quota exceeded|Stale file handle|Input/output error"
        r"|Read-only file system|transport endpoint shutdown|PytorchStreamWriter failed writing"
        r"|inline_container\.cc:\d+\] \. unexpected pos"
    ),
    Cause.WATCHDOG: (
        r"Watchdog caught collective operation timeout|watchdog got stuck"
        r"|Timed out waiting \d+ms for \w+ operation|failed to pass monitoredBarrier"
    ),
    Cause.PROGRAM_ERROR: r"device-side assert triggered",
    Cause.CUDA_ERROR: (
        r"(?:CUDA|HIP) (?:error: |ERROR\])|CUDA_ERROR_[A-Z]|CU(?:BLAS|DNN)_STATUS_[A-Z]"
        r"|ncclUnhandledCudaError|unhandled cuda error|Memory access fault by GPU"
    ),
    Cause.NETWORK_ERROR: (
        r"nccl(?:Remote|System)Error|NET/IB ?: Got completion|Connection (?:reset|closed) by"
        r"|Dist(?:Network|Store|Backend)Error|Rendezvous(?:Connection|Timeout|Closed)Error"
        r"|(?:Connect(?:ion)?(?:Refused|Aborted)?|BrokenPipe|ChunkedEncoding|HTTP)Error\b"
        r"|(?:Read|Connect)Timeout(?:Error)?:|NCCL error|NCCL communicator was aborted"
    ),
    Cause.CANCELLED: r"KeyboardInterrupt|got signal: 2\b",
    Cause.CRASH: (
        r"Segmentation fault|Bus error|Fatal Python error|SignalException|is killed by signal"
        r"|exited unexpectedly|failed \(exitcode: |exits with return code = | Killed {10}"
        r"|srun: error: \S+ tasks? "
    ),
}
_PATTERNS = {cause: re.compile(words) for cause, words in _WORDS.items()}
# Nearly every line of a log has none of these, and is spared the patterns.
_WORTH_A_LOOK = re.compile(
    r"rror|ERROR|xception|ail|FAIL|ill|emory|imeout|imed out|n fault|s fault|nterrupt|device|quota"
    r"|Stale|stuck|alloc|GPU is|the bus|nvlink|completion|Connection|signal|exit|Read-only|_STATUS_"
)
# The last line of a Python traceback, after any launcher's labels.
_EXCEPTION = re.compile(
    r"(?:\s*(?:[\w.-]+: |\[[\w,]+\](?:<\w+>)?:|\[pod/\S+\] |\d{4}-\S+Z )){0,3}?\s*"
    r"((?:[a-z_]\w*\.)*[A-Z]\w*(?:Error|Exception)|Exception|StopIteration)(?=: |:?\s*$)"
)
_MERE_WRAPPERS = ("ChildFailedError", "CalledProcessError", "ProcessRaisedException")
# A scheduler or a person gives a reason in a word or two.
_REASONS = {
    Cause.XID: r"\bxid",
    Cause.OUT_OF_MEMORY: r"\boom|out.of.memory",
    Cause.PREEMPTED: r"preempt|spot.(?:reclaim|interrupt)",
    Cause.NODE_FAILURE: r"node.?(?:fail|lost|down|not.?ready)",
    Cause.HARDWARE_ERROR: r"\becc\b|hardware|gpu.(?:fault|failure|lost)",
    Cause.WATCHDOG: r"watchdog|nccl.time",
    Cause.TIME_LIMIT: r"time.?limit|wall.?time|deadline",
}
_OF_STATE = {
    "TIMEOUT": Cause.TIME_LIMIT,
    "DEADLINE": Cause.TIME_LIMIT,
    "PREEMPTED": Cause.PREEMPTED,
    "EVICTED": Cause.PREEMPTED,
    "NODE_FAIL": Cause.NODE_FAILURE,
    "BOOT_FAIL": Cause.NODE_FAILURE,
    "OUT_OF_MEMORY": Cause.OUT_OF_MEMORY,
    "CANCELLED": Cause.CANCELLED,
    "CANCELED": Cause.CANCELLED,
    "REQUEUED": Cause.REQUEUED,
    "RESIZING": Cause.RESIZED,
    "FAILED": Cause.CRASH,
}


def cause_of_state(state: str | None) -> Cause:
    return _OF_STATE.get(state or "", Cause.UNKNOWN)


def read_error(line: str) -> tuple[Cause, str] | None:
    """The cause that a log's line points to, and the part of the line that does."""
    line = line[:2000]
    if not _WORTH_A_LOOK.search(line) or "Warning: " in line:
        return None
    raised = _EXCEPTION.match(line)
    for cause, pattern in _PATTERNS.items():
        if match := pattern.search(line):
            return cause, excerpt(line[raised.start(1) if raised else match.start() :])
    if raised and not raised[1].endswith(_MERE_WRAPPERS):
        return Cause.PROGRAM_ERROR, excerpt(line[raised.start(1) :])
    return None


def read_reason(reason: str) -> Cause | None:
    for cause, words in _REASONS.items():
        if re.search(words, reason, re.IGNORECASE):
            return cause
    found = read_error(reason)
    return found[0] if found else None
