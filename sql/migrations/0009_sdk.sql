-- A process's latest record, and apart from it the latest that gave its settings.
CREATE TABLE IF NOT EXISTS sdk_ranks (
    stream UInt64,
    job String,
    process UInt64,
    settings String CODEC(ZSTD),
    serial Int64,
    time DateTime64(6, 'UTC'),
    started DateTime64(6, 'UTC'),
    opened DateTime64(6, 'UTC'),
    rank Int64,
    world_size Nullable(Int64),
    host LowCardinality(String),
    pid Int64,
    scheduler_job LowCardinality(String),
    cluster LowCardinality(String),
    attempt LowCardinality(String),
    rendezvous LowCardinality(String),
    gpu_index Nullable(Int64),
    gpu_uuid String,
    gpu_model LowCardinality(String),
    is_timeline Bool,
    period_s Int64,
    block_steps Int64,
    doing LowCardinality(String),
    steps Int64,
    seq_len Nullable(Int64),
    gc_us Int64,
    longest_gc_us Int64,
    dropped Int64,
    state LowCardinality(String),
    reason String,
    stalled Nullable(DateTime64(6, 'UTC')),
    timeout_s Nullable(Float64),
    stack String CODEC(ZSTD),
    pending String CODEC(ZSTD),
    version UInt128 MATERIALIZED bitShiftLeft(toUInt128(serial), 64) + stream,
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree(version)
PARTITION BY toYYYYMM(opened)
ORDER BY (job, process, settings)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- The timeline ranks' rows stay for good, as a log's do. The others' expire with the telemetry.
CREATE TABLE IF NOT EXISTS sdk_steps (
    stream UInt64 CODEC(ZSTD),
    job LowCardinality(String),
    is_timeline Bool,
    process UInt64 CODEC(ZSTD),
    kind LowCardinality(String),
    `index` Int64 CODEC(Delta, ZSTD),
    time DateTime64(6, 'UTC') CODEC(Delta, ZSTD),
    step Nullable(Int64) CODEC(ZSTD),
    count Int64 CODEC(ZSTD),
    length_us Int64 CODEC(ZSTD),
    own_us Int64 CODEC(ZSTD),
    gpu_us Nullable(Int64) CODEC(ZSTD),
    wait_us Int64 CODEC(ZSTD),
    gc_us Int64 CODEC(ZSTD),
    value Nullable(Float64) CODEC(ZSTD),
    received DateTime('UTC') DEFAULT now() CODEC(ZSTD)
) ENGINE = ReplacingMergeTree(stream)
PARTITION BY toYYYYMM(time)
ORDER BY (job, is_timeline, process, kind, `index`, time)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS sdk_collectives (
    stream UInt64 CODEC(ZSTD),
    job LowCardinality(String),
    time DateTime64(6, 'UTC') CODEC(Delta, ZSTD),
    process UInt64 CODEC(ZSTD),
    record Int64 CODEC(ZSTD),
    `group` LowCardinality(String),
    description LowCardinality(String),
    comm_rank Nullable(Int64) CODEC(ZSTD),
    comm_size Nullable(Int64) CODEC(ZSTD),
    seq Int64 CODEC(ZSTD),
    op LowCardinality(String),
    backend LowCardinality(String),
    is_p2p Bool,
    peer Nullable(Int64) CODEC(ZSTD),
    end Nullable(DateTime64(6, 'UTC')) CODEC(ZSTD),
    duration_us Nullable(Int64) CODEC(ZSTD),
    size_bytes Nullable(Int64) CODEC(ZSTD),
    received DateTime('UTC') DEFAULT now() CODEC(ZSTD)
) ENGINE = ReplacingMergeTree(stream)
PARTITION BY toDate(time)
ORDER BY (job, time, process, record)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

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
FROM sdk_ranks ORDER BY serial DESC LIMIT 1 BY job, process;
