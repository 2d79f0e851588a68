"""A clock that jumps past the retention makes every stored result look old."""

import time
from contextlib import closing

from flopledger.app.analysis.analyst import Analyst
from flopledger.core.frames import US_PER_DAY
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.logs import read_logs
from flopledger.ingest.otlp.metrics import read_metrics
from flopledger.sql.expiry import set_retention
from flopledger.sql.store import open_store

from live import events_request, metrics_request, point
from support import T0, event, steps


def test_a_running_job_takes_its_new_steps_in_the_very_next_pass(store):
    busy = [point("DCGM_FI_DEV_GPU_UTIL", T0 + at_s, 99.0, gpu="0") for at_s in (5, 15)]
    start = event("start", 0, gpus=1, hosts="n1")
    with open_store(str(store), create=True) as opened, closing(Committer(opened)) as committer:
        set_retention(opened, 30)
        analyst, now_us = Analyst(opened), time.time_ns() // 1000
        committer.submit(read_metrics(metrics_request(busy, "n1"))).result()
        for last, off_days in ((2, 0), (3, 400)):
            events = events_request([start, *steps(1, last, 0)])
            committer.submit(read_logs(events, (), None)).result()
            analyst.run_pass(now_us + off_days * US_PER_DAY)
            assert opened.frame("SELECT steps FROM jobs").item() == last
