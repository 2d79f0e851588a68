-- Facts sit under a natural key, so a repeat collapses by itself. `received` is for expiry and is
-- never part of a key. Where two streams state the same fact, the version column picks one
-- whatever the order of arrival.

-- Written after a stream's facts. Facts whose stream is absent here are not analysed.
CREATE TABLE IF NOT EXISTS streams (
    stream UInt64,
    path String,
    folder String,
    format LowCardinality(String),
    records Int64,
    skipped Int64,
    warnings Array(String),
    zone_assumed Bool,
    options String,
    imported DateTime64(6, 'UTC'),
    is_live Bool,
    host String,
    sample_window_s Nullable(Float64),
    sample_period_s Nullable(Float64)
) ENGINE = ReplacingMergeTree(imported)
ORDER BY stream
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- Only `samples` grows with a repeat, and it is only asked whether it is above one. `mark`
-- links streams in different folders: it is a trace's widest communicator, or a dump's rank.
CREATE TABLE IF NOT EXISTS spans (
    stream UInt64,
    source LowCardinality(String),
    gpu String,
    host SimpleAggregateFunction(max, String),
    start SimpleAggregateFunction(min, Nullable(DateTime64(6, 'UTC'))),
    end SimpleAggregateFunction(max, Nullable(DateTime64(6, 'UTC'))),
    samples SimpleAggregateFunction(sum, Int64),
    mark SimpleAggregateFunction(max, String),
    comms SimpleAggregateFunction(groupUniqArrayArray, Array(String)),
    busy_share SimpleAggregateFunction(min, Nullable(Float64)),
    received SimpleAggregateFunction(max, DateTime('UTC')) DEFAULT now()
) ENGINE = AggregatingMergeTree
ORDER BY (stream, source, gpu)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- Written after the facts that it speaks of. Analysis workers follow it to learn what to redo.
CREATE TABLE IF NOT EXISTS changes (
    write UInt64,
    source LowCardinality(String),
    stream UInt64,
    job String,
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    received DateTime64(6, 'UTC') DEFAULT now64(6)
) ENGINE = MergeTree
PARTITION BY toDate(received)
ORDER BY received
TTL toDateTime(received) + INTERVAL 14 DAY
SETTINGS ttl_only_drop_parts = 1, fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS rejections (
    cause LowCardinality(String),
    records Int64,
    example String,
    received DateTime64(6, 'UTC') DEFAULT now64(6)
) ENGINE = MergeTree
ORDER BY received
TTL toDateTime(received) + INTERVAL 14 DAY;

-- A live log can be overwritten in place, and then reuses its line numbers. `digest` keeps both
-- lines, and `observed`, when the collector first read each, orders them. Files leave both empty.
CREATE TABLE IF NOT EXISTS log_facts (
    stream UInt64,
    line Int64,
    kind LowCardinality(String),
    name LowCardinality(String),
    value Nullable(String),
    time Nullable(DateTime64(6, 'UTC')),
    step Nullable(Int64),
    total_steps Nullable(Int64),
    samples Nullable(Int64),
    global_batch Nullable(Int64),
    duration_s Nullable(Float64),
    loss Nullable(Float64),
    tokens Nullable(Float64),
    tokens_per_s Nullable(Float64),
    tflops Nullable(Float64),
    mfu Nullable(Float64),
    digest Int64,
    observed DateTime64(6, 'UTC'),
    earliness UInt64 MATERIALIZED bitNot(toUInt64(toUnixTimestamp64Micro(observed))),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree(earliness)
PARTITION BY toYYYYMM(ifNull(time, toDateTime64(0, 6, 'UTC')))
ORDER BY (stream, line, kind, name, digest)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS job_events (
    stream UInt64,
    cluster LowCardinality(String),
    job String,
    time DateTime64(6, 'UTC'),
    event LowCardinality(String),
    step Nullable(Int64),
    hosts String,
    reason String,
    duration_s Nullable(Float64),
    tokens Nullable(Float64),
    loss Nullable(Float64),
    gpus Nullable(Int64),
    state Nullable(String),
    attempt Nullable(String),
    allocation Nullable(String),
    raw_id Nullable(String),
    gpu_indices Nullable(String),
    exit_code Nullable(Int64),
    signal Nullable(Int64),
    failed_node Nullable(String),
    run Nullable(String),
    user Nullable(String),
    team Nullable(String),
    provider Nullable(String),
    gpu_model Nullable(String),
    model Nullable(String),
    precision Nullable(String),
    seq_len Nullable(Int64),
    global_batch Nullable(Int64),
    total_steps Nullable(Int64),
    received DateTime('UTC') DEFAULT now(),
    INDEX by_raw_id raw_id TYPE bloom_filter(0.001)
) ENGINE = CoalescingMergeTree
PARTITION BY toYYYYMM(time)
ORDER BY (job, cluster, time, event, step, hosts, reason, allocation)
SETTINGS allow_nullable_key = 1, fsync_after_insert = 1, fsync_part_directory = 1;

-- One row for each attempt. Of two snapshots of it, the one that knows more wins. The
-- controller's, which alone has `gpu_indices`, is kept beside accounting's.
CREATE TABLE IF NOT EXISTS allocations (
    stream UInt64,
    cluster LowCardinality(String),
    job String,
    submit Nullable(DateTime64(6, 'UTC')),
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    elapsed_s Nullable(Int64),
    time_limit_s Nullable(Int64),
    raw_id Nullable(String),
    name Nullable(String),
    state Nullable(String),
    gpus Nullable(Int64),
    hosts String,
    gpu_indices Nullable(String),
    reason Nullable(String),
    exit_code Nullable(Int64),
    signal Nullable(Int64),
    failed_node Nullable(String),
    run Nullable(String),
    user Nullable(String),
    team Nullable(String),
    provider Nullable(String),
    gpu_model Nullable(String),
    model Nullable(String),
    precision Nullable(String),
    seq_len Nullable(Int64),
    global_batch Nullable(Int64),
    total_steps Nullable(Int64),
    progress UInt128 MATERIALIZED bitShiftLeft(
        toUInt128(isNotNull(end) * 1000000000000 + ifNull(elapsed_s, 0) * 2 + isNotNull(gpus)), 64
    ) + stream,
    received DateTime('UTC') DEFAULT now(),
    INDEX by_raw_id raw_id TYPE bloom_filter(0.001)
) ENGINE = ReplacingMergeTree(progress)
PARTITION BY toYYYYMM(coalesce(submit, start, toDateTime64(0, 6, 'UTC')))
ORDER BY (job, cluster, submit, start, gpu_indices)
SETTINGS allow_nullable_key = 1, fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS gpu_devices (
    stream UInt64,
    gpu String,
    uuid Nullable(String),
    host Nullable(String),
    `index` Nullable(Int64),
    pci Nullable(String),
    model Nullable(String),
    received DateTime('UTC') DEFAULT now()
) ENGINE = CoalescingMergeTree
ORDER BY (gpu, stream)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- One scrape can arrive in parts, which merge. A page saved to a file has no time: its `time` is
-- the epoch and `page`, otherwise 0, tells it from other pages. `slice` is a MIG instance.
-- `holders` are the pods or Slurm jobs that the exporter named, separated by commas.
CREATE TABLE IF NOT EXISTS gpu_samples (
    stream UInt64 CODEC(ZSTD),
    gpu LowCardinality(String),
    time DateTime64(6, 'UTC') CODEC(DoubleDelta, ZSTD),
    page UInt64 CODEC(ZSTD),
    slice LowCardinality(String),
    slice_size Nullable(Int64) CODEC(ZSTD),
    holders Nullable(String) CODEC(ZSTD),
    activity_blank Nullable(Bool) CODEC(ZSTD),
    util Nullable(Float64) CODEC(ZSTD),
    memory_util Nullable(Float64) CODEC(ZSTD),
    tensor_active Nullable(Float64) CODEC(ZSTD),
    sm_active Nullable(Float64) CODEC(ZSTD),
    engine_active Nullable(Float64) CODEC(ZSTD),
    dram_active Nullable(Float64) CODEC(ZSTD),
    power_w Nullable(Float64) CODEC(ZSTD),
    energy_j Nullable(Float64) CODEC(ZSTD),
    sm_clock_mhz Nullable(Float64) CODEC(ZSTD),
    memory_clock_mhz Nullable(Float64) CODEC(ZSTD),
    gpu_temp_c Nullable(Float64) CODEC(ZSTD),
    memory_temp_c Nullable(Float64) CODEC(ZSTD),
    memory_used_mib Nullable(Float64) CODEC(ZSTD),
    memory_free_mib Nullable(Float64) CODEC(ZSTD),
    nvlink_bytes_per_s Nullable(Float64) CODEC(ZSTD),
    xid Nullable(Float64) CODEC(ZSTD),
    recent_xid Nullable(Float64) CODEC(ZSTD),
    clock_events Nullable(Float64) CODEC(ZSTD),
    power_violation_s Nullable(Float64) CODEC(ZSTD),
    thermal_violation_s Nullable(Float64) CODEC(ZSTD),
    pcie_replays Nullable(Float64) CODEC(ZSTD),
    ecc_double_bit_errors Nullable(Float64) CODEC(ZSTD),
    remapped_rows_correctable Nullable(Float64) CODEC(ZSTD),
    remapped_rows_uncorrectable Nullable(Float64) CODEC(ZSTD),
    row_remap_failed Nullable(Float64) CODEC(ZSTD),
    row_remap_pending Nullable(Float64) CODEC(ZSTD),
    ecc_single_bit_errors Nullable(Float64) CODEC(ZSTD),
    nvlink_crc_errors Nullable(Float64) CODEC(ZSTD),
    nvlink_replays Nullable(Float64) CODEC(ZSTD),
    nvlink_recoveries Nullable(Float64) CODEC(ZSTD),
    received DateTime('UTC') DEFAULT now() CODEC(ZSTD)
) ENGINE = CoalescingMergeTree
PARTITION BY toDate(time)
ORDER BY (gpu, time, page, slice)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- The driver's kernel lines. The kind `uuid` is the line that names the GPU at a PCI address. `node`
-- is the short host name, or else the file. `prefix` is what stood before the message. `yearless`
-- is a local date that had no year, as if it were UTC in 2024.
CREATE TABLE IF NOT EXISTS gpu_xids (
    stream UInt64,
    node String,
    pci LowCardinality(String),
    code Int64,
    time Nullable(DateTime64(6, 'UTC')),
    prefix String,
    message String CODEC(ZSTD),
    line Nullable(Int64),
    host Nullable(String),
    uuid Nullable(String),
    pid Nullable(Int64),
    process Nullable(String),
    kind LowCardinality(String),
    yearless Nullable(DateTime64(6, 'UTC')),
    uptime_s Nullable(Float64),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree(stream)
PARTITION BY toYYYYMM(ifNull(time, toDateTime64(0, 6, 'UTC')))
ORDER BY (node, pci, code, time, prefix, message)
SETTINGS allow_nullable_key = 1, fsync_after_insert = 1, fsync_part_directory = 1;

-- `time` is on its host's clock: the end in a verbose record, and else when it was written.
CREATE TABLE IF NOT EXISTS collectives (
    stream UInt64,
    comm LowCardinality(String),
    op LowCardinality(String),
    seq Int64 CODEC(Delta, ZSTD),
    comm_rank Int64 CODEC(Delta, ZSTD),
    comm_size Int64,
    host LowCardinality(String),
    pid Int64,
    time DateTime64(6, 'UTC') CODEC(Delta, ZSTD),
    duration_us Nullable(Int64) CODEC(ZSTD),
    size_bytes Int64,
    is_p2p Bool,
    peer Nullable(Int64),
    gpu_timed Bool,
    start Nullable(DateTime64(6, 'UTC')) CODEC(ZSTD),
    rank Nullable(Int64),
    gpu_index Nullable(Int64),
    description LowCardinality(Nullable(String)),
    step Nullable(Int64),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree(stream)
PARTITION BY toDate(time)
ORDER BY (toStartOfTenMinutes(time), comm, op, seq, comm_rank)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- A Flight Recorder dump is a snapshot whose group names mean nothing outside its job, so the
-- dump itself leads the key.
CREATE TABLE IF NOT EXISTS recorder_groups (
    stream UInt64,
    rank Int64,
    `group` String,
    description String,
    members Array(Int64) CODEC(ZSTD),
    host Nullable(String),
    taken Nullable(DateTime64(6, 'UTC')),
    stack Nullable(String) CODEC(ZSTD),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree
ORDER BY (stream, `group`)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS recorder_entries (
    stream UInt64,
    rank Int64,
    record Int64,
    `group` LowCardinality(String),
    seq Int64,
    op LowCardinality(String),
    is_p2p Bool,
    peer Nullable(Int64),
    finished Bool,
    time DateTime64(6, 'UTC'),
    duration_us Nullable(Int64),
    end Nullable(DateTime64(6, 'UTC')),
    backend LowCardinality(String),
    retired Bool,
    timeout_us Nullable(Int64),
    size_bytes Nullable(Int64),
    shape LowCardinality(String),
    caller LowCardinality(Nullable(String)),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMM(time)
ORDER BY (stream, record)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS ras_ranks (
    stream UInt64,
    time DateTime64(6, 'UTC'),
    comm String,
    comm_rank Int64,
    comm_size Int64,
    host LowCardinality(String),
    pid Int64,
    gpu_index Nullable(Int64),
    state LowCardinality(String),
    launches Nullable(Int64),
    counts String,
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree
ORDER BY (stream, time, comm, comm_rank)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
