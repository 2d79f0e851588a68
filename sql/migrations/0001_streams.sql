-- Where facts came from, what is new, and how far the analysis has got.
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

-- A journal of the imports of files, so that one which was cut short is found and done again.
CREATE TABLE IF NOT EXISTS stream_imports (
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
    sample_period_s Nullable(Float64),
    is_finished Bool
) ENGINE = ReplacingMergeTree
ORDER BY stream
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- The extent of each stream's telemetry, kept after that expires. `source` is its table.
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
ORDER BY (source, stream, gpu)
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

-- When each stream was last written to, as of the last upkeep. Later writes are in `changes`.
CREATE TABLE IF NOT EXISTS arrivals (
    stream UInt64,
    received DateTime64(6, 'UTC')
) ENGINE = ReplacingMergeTree
ORDER BY stream;

-- What the receiver refused or left out, by cause, with an example of each.
CREATE TABLE IF NOT EXISTS rejections (
    cause LowCardinality(String),
    records Int64,
    example String,
    received DateTime64(6, 'UTC') DEFAULT now64(6)
) ENGINE = MergeTree
ORDER BY received
TTL toDateTime(received) + INTERVAL 14 DAY;

-- How far each worker has followed `changes`, and the settings that all analysis must share.
-- The last insert wins. `written` is not the version, or a clock set back would keep an older row.
CREATE TABLE IF NOT EXISTS analysis_state (
    name String,
    value String,
    written DateTime64(6, 'UTC') DEFAULT now64(6)
) ENGINE = ReplacingMergeTree
ORDER BY name;
