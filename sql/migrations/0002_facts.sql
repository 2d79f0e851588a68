-- What schedulers, trainers, kernels and people have said of jobs and nodes. It is kept for good.
-- Facts sit under a natural key, so a repeat collapses by itself. `received`, their arrival, is
-- never part of a key. Where two streams state the same fact, a version column picks one
-- whatever the order of arrival.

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

-- `job` is empty in an event of a node. Rows under one key merge, and fill in each other's nulls.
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

-- From `start` to `end`, `name` is on the machine `host`; core/place_facts.py has the rest. Rows of
-- one stay merge, so a pod's end can follow its start, and each scrape only lengthens a stay.
CREATE TABLE IF NOT EXISTS place_facts (
    stream UInt64,
    kind LowCardinality(String),
    name String,
    host String,
    stay Int64,
    start SimpleAggregateFunction(min, Nullable(DateTime64(6, 'UTC'))),
    end SimpleAggregateFunction(max, Nullable(DateTime64(6, 'UTC'))),
    cluster LowCardinality(String),
    pod String,
    rack SimpleAggregateFunction(max, Nullable(String)),
    switch SimpleAggregateFunction(max, Nullable(String)),
    nvlink_domain SimpleAggregateFunction(max, Nullable(String)),
    gpus SimpleAggregateFunction(max, Nullable(Int64)),
    gpu_model SimpleAggregateFunction(max, Nullable(String)),
    gpu String,
    gpu_index SimpleAggregateFunction(max, Nullable(Int64)),
    pid Int64,
    received SimpleAggregateFunction(max, DateTime('UTC')) DEFAULT now()
) ENGINE = AggregatingMergeTree
ORDER BY (kind, stay, name, host, stream, cluster, pod, gpu, pid)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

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

-- One row for each run of nccl-tests, and for each test and GPU of a run of `dcgmi diag`.
-- `check_id` is a digest of the run, so a copy of it in another file collapses. Runs can be
-- compared where `test` and `setup` agree; `figures` holds the value of each of `measures`.
CREATE TABLE IF NOT EXISTS check_runs (
    stream UInt64,
    check_id String,
    test String,
    gpu_index Nullable(Int64),
    tool LowCardinality(String),
    line Nullable(Int64),
    time Nullable(DateTime64(6, 'UTC')),
    hosts Array(String),
    setup String,
    status LowCardinality(String),
    errors Array(String),
    error_hosts Array(String),
    measures Array(String),
    figures Array(Float64),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree(stream)
ORDER BY (check_id, test, gpu_index)
SETTINGS allow_nullable_key = 1, fsync_after_insert = 1, fsync_part_directory = 1;

-- A blank provider, cluster or GPU model stands for any. A row with no `gpus` is only a price.
CREATE TABLE IF NOT EXISTS contract_rows (
    stream UInt64,
    line Int64,
    contract String,
    provider String,
    cluster String,
    gpu_model String,
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    price Float64,
    currency Nullable(String),
    gpus Nullable(Int64),
    gpus_per_node Nullable(Int64),
    sla Nullable(Float64),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree
ORDER BY (stream, line)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
