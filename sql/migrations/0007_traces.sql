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
