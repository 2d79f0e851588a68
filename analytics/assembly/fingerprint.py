"""A digest of what grouping made of a job."""

from flopledger.analytics.assembly import placing
from flopledger.analytics.assembly.model import Job
from flopledger.core.digests import digest_of
from flopledger.core.options import Options
from flopledger.core.results import DEFINITIONS


def fingerprint_of(job: Job, options: Options) -> int:
    """It is odd. It changes when a fact elsewhere moves something in or out, and with a release
    that defines the results anew."""
    parts = (
        DEFINITIONS,
        sorted(job.streams),
        sorted(job.aliases),
        sorted(job.gpus),
        [fault.signature for fault in job.faults],
        [(a.start_us, a.end_us, a.state, len(a.steps), a.signs) for a in job.attempts],
        [sorted(attempt.hosts) for attempt in job.attempts],
        placing.signature(job),
        options.to_json(),
    )
    return int(digest_of(parts), 16) | 1
