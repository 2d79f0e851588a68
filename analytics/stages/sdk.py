"""Add what the SDK's ranks say beyond the timeline: their tokens, lateness and stalls."""

from flopledger.analytics.sdk import blocks
from flopledger.analytics.sdk.lateness import lateness, on_job_clock
from flopledger.analytics.sdk.stalls import find_stall
from flopledger.analytics.sdk.timings import judge_timings
from flopledger.analytics.stages.case import Case
