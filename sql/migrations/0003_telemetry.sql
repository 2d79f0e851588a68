-- The dense facts: samples, steps, collectives and traces, keyed as the other facts are.
-- `sql/expiry.py` says which of them expire.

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

-- `host` is the short name. Drivers differ in the counters that they have, so each is a row.
CREATE TABLE IF NOT EXISTS port_samples (
    stream UInt64 CODEC(ZSTD),
    host LowCardinality(String),
    device LowCardinality(String),
    port LowCardinality(String),
    counter LowCardinality(String),
    time DateTime64(6, 'UTC') CODEC(DoubleDelta, ZSTD),
    page UInt64 CODEC(ZSTD),
    value Float64 CODEC(ZSTD),
    received DateTime('UTC') DEFAULT now() CODEC(ZSTD)
) ENGINE = ReplacingMergeTree(stream)
PARTITION BY toYYYYMM(time)
ORDER BY (host, device, port, counter, time, page)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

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

CREATE TABLE IF NOT EXISTS nccl_lines (
    stream UInt64,
    line Int64 CODEC(Delta, ZSTD),
    part Int64,
    kind LowCardinality(String),
    time Nullable(DateTime64(6, 'UTC')),
    host LowCardinality(Nullable(String)),
    pid Nullable(Int64),
    gpu_index Nullable(Int64),
    rank Nullable(Int64),
    comm LowCardinality(Nullable(String)),
    comm_id Nullable(String),
    comm_rank Nullable(Int64),
    comm_size Nullable(Int64),
    description LowCardinality(Nullable(String)),
    op LowCardinality(Nullable(String)),
    seq Nullable(Int64),
    enqueued Nullable(Int64),
    completed Nullable(Int64),
    elements Nullable(Int64),
    size_bytes Nullable(Int64),
    duration_us Nullable(Int64),
    bus_gb_per_s Nullable(Float64),
    peer_address Nullable(String),
    detail Nullable(String),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree
ORDER BY (stream, line, part, kind)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- A trace's group names mean nothing outside its job, so the file leads the key.
CREATE TABLE IF NOT EXISTS trace_events (
    stream UInt64,
    record Int64 CODEC(Delta, ZSTD),
    kind LowCardinality(String),
    rank Nullable(Int64),
    world_size Nullable(Int64),
    backend LowCardinality(String),
    host LowCardinality(String),
    pid Nullable(Int64),
    gpu_index Nullable(Int64),
    gpu_model LowCardinality(Nullable(String)),
    `group` LowCardinality(String),
    description LowCardinality(Nullable(String)),
    group_rank Nullable(Int64),
    group_size Nullable(Int64),
    op LowCardinality(String),
    seq Nullable(Int64),
    peer Nullable(Int64),
    step Nullable(Int64),
    time DateTime64(6, 'UTC') CODEC(Delta, ZSTD),
    duration_us Float64,
    overlapped_us Nullable(Float64),
    size_bytes Nullable(Int64),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree
ORDER BY (stream, record)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- A trace that times compute as well as communication. Its steps have no date, and its ranks mean
-- nothing outside it, so the file leads the key.
CREATE TABLE IF NOT EXISTS pipeline_ops (
    stream UInt64,
    step Int64,
    rank Int64,
    op LowCardinality(String),
    seq Int64,
    stage Int64,
    replica Int64,
    chunk Nullable(Int64),
    start_us Int64 CODEC(Delta, ZSTD),
    duration_us Int64 CODEC(ZSTD),
    world_size Nullable(Int64),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree
ORDER BY (stream, step, rank, op, seq)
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
