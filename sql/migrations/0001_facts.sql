-- Facts sit under a natural key, so a repeat collapses by itself. `received` is for expiry and is
-- never part of a key. Where two streams state the same fact, the version column picks one
-- whatever the order of arrival.
-- The tables that every commit writes have `merge_selector_base = 10`. By default any part under a
-- megabyte counts as small, and would be merged again after every fifth commit.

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
SETTINGS auto_statistics_types = '', merge_selector_base = 10, fsync_after_insert = 1, fsync_part_directory = 1;

-- Written after the facts that it speaks of. Analysis workers follow it to learn what to redo.
CREATE TABLE IF NOT EXISTS changes (
    write UInt64 CODEC(ZSTD),
    source LowCardinality(String),
    stream UInt64 CODEC(ZSTD),
    job String CODEC(ZSTD),
    start Nullable(DateTime64(6, 'UTC')) CODEC(GCD, Delta, ZSTD),
    end Nullable(DateTime64(6, 'UTC')) CODEC(GCD, Delta, ZSTD),
    received DateTime64(6, 'UTC') DEFAULT now64(6)
) ENGINE = MergeTree
PARTITION BY toDate(received)
ORDER BY received
TTL toDateTime(received) + INTERVAL 14 DAY
SETTINGS auto_statistics_types = '', merge_selector_base = 10, ttl_only_drop_parts = 1, fsync_after_insert = 1, fsync_part_directory = 1;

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
-- A reading is kept as a whole number, `util_e9`, and read through its alias, `util`. GCD finds the
-- sensor's own step, so it takes under half the room of a double. T64 suits the noisy fields, and
-- Delta the counters and those that seldom change.
CREATE TABLE IF NOT EXISTS gpu_samples (
    stream UInt64 CODEC(ZSTD),
    gpu LowCardinality(String),
    time DateTime64(6, 'UTC') CODEC(GCD, DoubleDelta, ZSTD),
    page UInt64 CODEC(ZSTD),
    slice LowCardinality(String),
    slice_size Nullable(Int64) CODEC(ZSTD),
    holders Nullable(String) CODEC(ZSTD),
    activity_blank Nullable(Bool) CODEC(ZSTD),
    util_e9 Nullable(Int64) CODEC(GCD, T64, ZSTD),
    memory_util_e9 Nullable(Int64) CODEC(GCD, T64, ZSTD),
    tensor_active_e9 Nullable(Int64) CODEC(GCD, T64, ZSTD),
    sm_active_e9 Nullable(Int64) CODEC(GCD, T64, ZSTD),
    engine_active_e9 Nullable(Int64) CODEC(GCD, T64, ZSTD),
    dram_active_e9 Nullable(Int64) CODEC(GCD, T64, ZSTD),
    power_w_e9 Nullable(Int64) CODEC(GCD, T64, ZSTD),
    energy_j_e6 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    sm_clock_mhz_e9 Nullable(Int64) CODEC(GCD, T64, ZSTD),
    memory_clock_mhz_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    gpu_temp_c_e9 Nullable(Int64) CODEC(GCD, T64, ZSTD),
    memory_temp_c_e9 Nullable(Int64) CODEC(GCD, T64, ZSTD),
    memory_used_mib_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    memory_free_mib_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    nvlink_bytes_per_s_e6 Nullable(Int64) CODEC(GCD, T64, ZSTD),
    xid_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    recent_xid_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    clock_events_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    power_violation_s_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    thermal_violation_s_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    pcie_replays_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    ecc_double_bit_errors_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    remapped_rows_correctable_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    remapped_rows_uncorrectable_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    row_remap_failed_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    row_remap_pending_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    ecc_single_bit_errors_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    nvlink_crc_errors_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    nvlink_replays_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    nvlink_recoveries_e9 Nullable(Int64) CODEC(GCD, Delta, ZSTD),
    util Nullable(Float64) ALIAS util_e9 / 1e9,
    memory_util Nullable(Float64) ALIAS memory_util_e9 / 1e9,
    tensor_active Nullable(Float64) ALIAS tensor_active_e9 / 1e9,
    sm_active Nullable(Float64) ALIAS sm_active_e9 / 1e9,
    engine_active Nullable(Float64) ALIAS engine_active_e9 / 1e9,
    dram_active Nullable(Float64) ALIAS dram_active_e9 / 1e9,
    power_w Nullable(Float64) ALIAS power_w_e9 / 1e9,
    energy_j Nullable(Float64) ALIAS energy_j_e6 / 1e6,
    sm_clock_mhz Nullable(Float64) ALIAS sm_clock_mhz_e9 / 1e9,
    memory_clock_mhz Nullable(Float64) ALIAS memory_clock_mhz_e9 / 1e9,
    gpu_temp_c Nullable(Float64) ALIAS gpu_temp_c_e9 / 1e9,
    memory_temp_c Nullable(Float64) ALIAS memory_temp_c_e9 / 1e9,
    memory_used_mib Nullable(Float64) ALIAS memory_used_mib_e9 / 1e9,
    memory_free_mib Nullable(Float64) ALIAS memory_free_mib_e9 / 1e9,
    nvlink_bytes_per_s Nullable(Float64) ALIAS nvlink_bytes_per_s_e6 / 1e6,
    xid Nullable(Float64) ALIAS xid_e9 / 1e9,
    recent_xid Nullable(Float64) ALIAS recent_xid_e9 / 1e9,
    clock_events Nullable(Float64) ALIAS clock_events_e9 / 1e9,
    power_violation_s Nullable(Float64) ALIAS power_violation_s_e9 / 1e9,
    thermal_violation_s Nullable(Float64) ALIAS thermal_violation_s_e9 / 1e9,
    pcie_replays Nullable(Float64) ALIAS pcie_replays_e9 / 1e9,
    ecc_double_bit_errors Nullable(Float64) ALIAS ecc_double_bit_errors_e9 / 1e9,
    remapped_rows_correctable Nullable(Float64) ALIAS remapped_rows_correctable_e9 / 1e9,
    remapped_rows_uncorrectable Nullable(Float64) ALIAS remapped_rows_uncorrectable_e9 / 1e9,
    row_remap_failed Nullable(Float64) ALIAS row_remap_failed_e9 / 1e9,
    row_remap_pending Nullable(Float64) ALIAS row_remap_pending_e9 / 1e9,
    ecc_single_bit_errors Nullable(Float64) ALIAS ecc_single_bit_errors_e9 / 1e9,
    nvlink_crc_errors Nullable(Float64) ALIAS nvlink_crc_errors_e9 / 1e9,
    nvlink_replays Nullable(Float64) ALIAS nvlink_replays_e9 / 1e9,
    nvlink_recoveries Nullable(Float64) ALIAS nvlink_recoveries_e9 / 1e9,
    received DateTime('UTC') DEFAULT now() CODEC(Delta, ZSTD)
) ENGINE = CoalescingMergeTree
PARTITION BY toDate(time)
ORDER BY (toStartOfHour(time), gpu, time, page, slice)
SETTINGS auto_statistics_types = '', merge_selector_base = 10, fsync_after_insert = 1, fsync_part_directory = 1;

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
SETTINGS auto_statistics_types = '', merge_selector_base = 10, fsync_after_insert = 1, fsync_part_directory = 1;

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
