CREATE OR REPLACE VIEW trainer_ranks (
    run String COMMENT 'The name given to the SDK, which is as a rule the `job_id` in `jobs`',
    scheduler_job String COMMENT 'The Slurm or Kubernetes job that it ran in; empty if unknown',
    restarts String COMMENT 'The restart counts of its scheduler and its launcher, joined by a dot',
    rank Int64 COMMENT 'The global rank',
    world_size Nullable(Int64) COMMENT 'The number of ranks, where the launcher says',
    host String COMMENT 'Its host, or its pod where it was not told the node',
    pid Int64 COMMENT 'Its process id',
    gpu String COMMENT 'The UUID of its GPU; empty if it has used none',
    start DateTime64(6, 'UTC') COMMENT 'When the process began',
    last_heard DateTime64(6, 'UTC') COMMENT 'The time of its latest record, by its own clock',
    state String COMMENT 'COMPLETED, FAILED or CANCELLED; empty while it runs, or if it was killed',
    reason String COMMENT 'The exception or signal that ended it',
    doing String COMMENT 'step, data_wait, checkpoint, restore or eval; empty between them',
    steps Int64 COMMENT 'Steps that this process finished',
    gc_s Float64 COMMENT 'Seconds paused for garbage collection',
    longest_gc_s Float64 COMMENT 'The longest such pause',
    dropped Int64 COMMENT 'Steps, phases, losses and collectives that its queues had no room for',
    stalled_since Nullable(DateTime64(6, 'UTC')) COMMENT 'Its last progress, if it makes none now',
    stack String COMMENT 'Its Python stack in that stall, innermost call last'
) COMMENT 'Each process that runs the SDK, as it last reported'
AS SELECT job AS run, toString(scheduler_job) AS scheduler_job, toString(attempt) AS restarts, rank,
    world_size, toString(host) AS host, pid, gpu_uuid AS gpu, started AS start, time AS last_heard,
    toString(state) AS state, reason, toString(doing) AS doing, steps, gc_us / 1e6 AS gc_s,
    longest_gc_us / 1e6 AS longest_gc_s, dropped, stalled AS stalled_since, stack
FROM sdk_ranks ORDER BY serial DESC LIMIT 1 BY job, process
