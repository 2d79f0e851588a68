-- Incidents, what became of their notifications, and silences.

-- One row for each revision of an incident. `notify` names the receivers that must hear of it, so
-- one insert both changes the incident and fills the outbox. `state` is the whole of it, as JSON.
-- `says` is the `kind` of `alert_deliveries`.
CREATE TABLE IF NOT EXISTS incidents (
    alert_id String,
    revision Int64,
    status LowCardinality(String),
    alertname LowCardinality(String),
    severity LowCardinality(String),
    symptoms Array(String),
    cluster Nullable(String),
    job_id Nullable(String),
    host Nullable(String),
    user Nullable(String),
    team Nullable(String),
    start DateTime64(6, 'UTC'),
    fired DateTime64(6, 'UTC'),
    end Nullable(DateTime64(6, 'UTC')),
    updated DateTime64(6, 'UTC'),
    summary String,
    suspect_ranks Array(Int64),
    suspect_hosts Array(String),
    suspect_gpus Array(String),
    lost_gpu_hours_per_hour Nullable(Float64),
    action String,
    resolution Nullable(String),
    silenced_until Nullable(DateTime64(6, 'UTC')),
    says LowCardinality(String),
    notify Array(String),
    state String CODEC(ZSTD)
) ENGINE = ReplacingMergeTree
ORDER BY (alert_id, revision)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS delivery_outcomes (
    alert_id String,
    revision Int64,
    receiver String,
    status LowCardinality(String),
    tries Int64,
    error Nullable(String),
    updated DateTime64(6, 'UTC'),
    version UInt64
) ENGINE = ReplacingMergeTree(version)
ORDER BY (alert_id, revision, receiver)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS silences (
    silence_id String,
    alertname Nullable(String),
    cluster Nullable(String),
    team Nullable(String),
    job_id Nullable(String),
    host Nullable(String),
    start DateTime64(6, 'UTC'),
    end DateTime64(6, 'UTC'),
    author String,
    reason String,
    written DateTime64(6, 'UTC') DEFAULT now64(6)
) ENGINE = ReplacingMergeTree
ORDER BY silence_id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
