-- Results that belong to no job. Where a table has `is_retracted`, the analysis writes only the rows
-- that changed, and retracts a row by writing it again with that set.

-- What is left of GPU samples once they have been sifted for signs of a fault.
CREATE TABLE IF NOT EXISTS gpu_signals (
    node String,
    gpu String,
    name LowCardinality(String),
    time DateTime64(6, 'UTC'),
    since Nullable(DateTime64(6, 'UTC')),
    value Float64,
    detail String,
    stream UInt64,
    run UInt64,
    is_retracted Bool
) ENGINE = ReplacingMergeTree(run)
PARTITION BY toYYYYMM(time)
ORDER BY (gpu, name, time, value)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_faults (
    fault_id String,
    host Nullable(String),
    gpus Array(String),
    kind String,
    code Nullable(Int64),
    codes Array(Int64),
    blame String,
    severity String,
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    records Int64,
    is_standing Bool,
    is_live Bool,
    repaired Nullable(DateTime64(6, 'UTC')),
    summary String,
    evidence Array(String),
    action String,
    jobs Array(String),
    attempts_ended Int64,
    lost_gpu_hours Nullable(Float64),
    run UInt64,
    is_retracted Bool
) ENGINE = ReplacingMergeTree(run)
ORDER BY fault_id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_checks (
    check_id String,
    tool String,
    test String,
    hosts Array(String),
    time Nullable(DateTime64(6, 'UTC')),
    verdict String,
    bus_gb_per_s Nullable(Float64),
    of_peers Nullable(Float64),
    of_history Nullable(Float64),
    detail Nullable(String),
    path String,
    run UInt64,
    is_retracted Bool
) ENGINE = ReplacingMergeTree(run)
ORDER BY check_id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_reliability (
    fleet String,
    cluster Nullable(String),
    provider Nullable(String),
    start DateTime64(6, 'UTC'),
    end DateTime64(6, 'UTC'),
    nodes Int64,
    node_days Float64,
    failures Int64,
    failures_per_1000_node_days Nullable(Float64),
    failures_per_1000_node_days_low Nullable(Float64),
    failures_per_1000_node_days_high Nullable(Float64),
    mtbf_h Nullable(Float64),
    mtbf_h_low Nullable(Float64),
    mtbf_h_high Nullable(Float64),
    median_repair_h Nullable(Float64),
    median_repair_h_low Nullable(Float64),
    median_repair_h_high Nullable(Float64),
    repairs Int64,
    mean_repair_h Nullable(Float64),
    gpu_hours Nullable(Float64),
    interruptions Int64,
    gpu_hours_per_interruption Nullable(Float64),
    gpu_hours_per_interruption_low Nullable(Float64),
    gpu_hours_per_interruption_high Nullable(Float64),
    notes Array(String),
    run UInt64,
    is_retracted Bool
) ENGINE = ReplacingMergeTree(run)
ORDER BY fleet
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- Findings that belong to no job.
CREATE TABLE IF NOT EXISTS result_fleet_findings (
    finding_id String,
    kind String,
    hosts Array(String),
    gpus Array(String),
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    confidence Float64,
    cost_gpu_hours Nullable(Float64),
    summary String,
    evidence Array(String),
    action String,
    fault_id Nullable(String),
    run UInt64,
    is_retracted Bool
) ENGINE = ReplacingMergeTree(run)
ORDER BY finding_id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- Recomputed whole, never added to. The fuller hour wins, since its samples may have expired.
CREATE TABLE IF NOT EXISTS gpu_rollups (
    gpu LowCardinality(String),
    hour DateTime('UTC'),
    samples UInt64,
    util Nullable(Float64),
    tensor_active Nullable(Float64),
    power_w Nullable(Float64),
    sm_clock_mhz Nullable(Float64),
    max_gpu_temp_c Nullable(Float64)
) ENGINE = ReplacingMergeTree(samples)
PARTITION BY toYYYYMM(hour)
ORDER BY (gpu, hour)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- `capacity_daily` takes seconds once there are many jobs, so the service then keeps copies of it.
CREATE TABLE IF NOT EXISTS capacity_snapshots (
    taken DateTime64(6, 'UTC'),
    day Date,
    pool String,
    paid_gpu_hours Float64,
    allocated_gpu_hours Float64,
    free_gpu_hours Float64,
    down_gpu_hours Float64,
    unobserved_gpu_hours Float64,
    on_demand_gpu_hours Float64,
    paid_cost Float64,
    free_cost Float64,
    allocated_by_hour Array(Float64)
) ENGINE = MergeTree
ORDER BY (taken, day)
TTL toDateTime(taken) + INTERVAL 2 HOUR;
