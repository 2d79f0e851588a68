"""A pipelined job in the layout of ByteDance's traces, from a plain schedule with no overlap."""

import io
import random

import polars as pl

META = "dp_size: 3\ndsp_size: 1\npp_size: 2\ntp_size: 2\nvpp_size: 1\nworld_size: 12\n"
_TRANSFER_S = 0.002


def pipeline_rows(work=lambda stage, replica, step, batch: 1, steps=8, stages=2, replicas=3):
    """All forward passes, then all backward ones; a send does not hold up its sender."""
    chance, rows = random.Random(1), []
    for step in range(steps):
        free_s = {}

        def add(stage, replica, op, seq, start_s, end_s, step=step):
            rank = 2 * (stage * replicas + replica)
            chunk = stage if op.endswith("compute") else -1
            rows.append((replica, stage, rank, 10 * step, op, start_s, end_s - start_s, seq, chunk))

        for replica in range(replicas):
            for way, order in (("forward", range(stages)), ("backward", range(stages)[::-1])):
                for batch in range(4):
                    before = None
                    for stage in order:
                        start_s = free_s.get((stage, replica), 0.0)
                        if before is not None:
                            sent_s = free_s[before, replica]
                            end_s = max(start_s, sent_s) + _TRANSFER_S
                            add(before, replica, f"{way}-send", batch, sent_s, end_s)
                            add(stage, replica, f"{way}-recv", batch, start_s, end_s)
                            start_s = end_s
                        took_s = 0.1 * work(stage, replica, step, batch) * chance.gauss(1, 0.005)
                        free_s[stage, replica], before = start_s + took_s, stage
                        add(stage, replica, f"{way}-compute", batch, start_s, start_s + took_s)
        for (stage, replica), start_s in free_s.items():
            end_s = max(free_s[stage, other] for other in range(replicas)) + 0.02
            add(stage, replica, "grads-reduce-scatter", 0, start_s, end_s)
    names = ("dp_rank", "stage", "rank", "step", "optype", "start_ts", "duration", "seq_id", "gmc")
    return pl.DataFrame(rows, names, orient="row", infer_schema_length=None)


def parquet(rows):
    file = io.BytesIO()
    rows.write_parquet(file)
    return file.getvalue()


def sample():
    return parquet(pipeline_rows(steps=2).with_columns(pl.col("rank") // 2))
