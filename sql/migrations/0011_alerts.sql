CREATE TABLE IF NOT EXISTS result_progress (
    run UInt64,
    job_id String,
    attempt Int64,
    start Nullable(DateTime64(6, 'UTC')),
    end DateTime64(6, 'UTC'),
    step Nullable(Int64),
    usual_gap_s Nullable(Float64),
    overdue DateTime64(6, 'UTC'),
    allowed_for String,
    silence Nullable(String),
    resumed Nullable(DateTime64(6, 'UTC')),
    heard Nullable(DateTime64(6, 'UTC')),
    silent_hosts Array(String),
    last_collective Nullable(DateTime64(6, 'UTC'))
) ENGINE = MergeTree
ORDER BY (job_id, run, attempt)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE OR REPLACE VIEW progress (
    job_id String COMMENT 'The job, as in `jobs`',
    attempt Int64 COMMENT 'The attempt, counted from 1',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'The first progress of the stretch; null when the attempt has shown none',
    end DateTime64(6, 'UTC') COMMENT 'Its last progress, or else the start of the attempt',
    step Nullable(Int64) COMMENT 'The last step logged',
    usual_gap_s Nullable(Float64) COMMENT 'Seconds between logged steps, towards its end',
    overdue DateTime64(6, 'UTC') COMMENT 'When the silence after it is longer than the past of the job explains',
    allowed_for String COMMENT 'What sets that time, such as its steps, start-up or a checkpoint',
    silence Nullable(String) COMMENT 'stalled; unheard when the telemetry stopped instead; null when neither is known',
    resumed Nullable(DateTime64(6, 'UTC')) COMMENT 'The next progress of the same attempt',
    heard Nullable(DateTime64(6, 'UTC')) COMMENT 'For a running attempt, the last word from those who report its progress',
    silent_hosts Array(String) COMMENT 'For a running attempt, its hosts whose collectors have stopped',
    last_collective Nullable(DateTime64(6, 'UTC')) COMMENT 'The last collective of the attempt'
) COMMENT 'One stretch of steady progress, and the silence after it'
AS SELECT * EXCEPT run FROM result_progress
WHERE cityHash64(job_id, run) IN (SELECT cityHash64(job_id, run) FROM result_pointers FINAL);

CREATE OR REPLACE VIEW gpu_feeds (
    host String COMMENT 'The node, as in `nodes`',
    gpus Int64 COMMENT 'GPUs whose metrics it has sent',
    usual_gap_s Nullable(Float64) COMMENT 'Mean seconds between the samples of a GPU',
    last_sample Nullable(DateTime64(6, 'UTC')) COMMENT 'Its latest sample',
    last_received DateTime64(6, 'UTC') COMMENT 'When the service last received one'
) COMMENT 'One node that sends GPU metrics to the service'
AS SELECT
    if(match(t.host, '^[0-9]+\\.'), t.host, lower(splitByChar('.', t.host)[1])) AS host,
    toInt64(uniqExact(s.gpu)) AS gpus,
    dateDiff('second', min(s.start), max(s.end)) / nullIf(greatest(sum(s.samples) / gpus - 1, 0), 0) AS usual_gap_s,
    max(s.end) AS last_sample, toDateTime64(max(s.received), 6, 'UTC') AS last_received
FROM spans AS s
JOIN (SELECT DISTINCT stream, host FROM streams WHERE is_live AND host != '') AS t ON s.stream = t.stream
WHERE s.gpu != ''
GROUP BY host;

-- One row for each revision of an incident. `notify` names the receivers that must hear of it, so
-- one insert both changes the incident and fills the outbox. `state` is the whole of it, as JSON.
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
    gpu_hours_lost_per_hour Nullable(Float64),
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
) ENGINE = ReplacingMergeTree(written)
ORDER BY silence_id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE OR REPLACE VIEW alert_deliveries (
    alert_id String COMMENT 'The incident, as in `alerts`',
    revision Int64 COMMENT 'Its revision, from 1. A receiver gets them in this order',
    receiver String COMMENT 'The name of the receiver in the settings',
    says String COMMENT 'opened, updated or resolved',
    queued DateTime64(6, 'UTC') COMMENT 'When it entered the outbox',
    status String COMMENT 'pending, retrying, delivered or failed',
    tries Int64 COMMENT 'Times that it was sent',
    last_try Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was last sent, or given up',
    error Nullable(String) COMMENT 'Why it is not delivered, with no address or key'
) COMMENT 'One notification to one receiver'
AS SELECT
    n.alert_id AS alert_id, n.revision AS revision, n.receiver AS receiver, n.says AS says,
    n.queued AS queued, ifNull(nullIf(toString(o.status), ''), 'pending') AS status,
    ifNull(o.tries, 0) AS tries, if(o.receiver != '', o.updated, NULL) AS last_try, o.error AS error
FROM (
    SELECT alert_id, revision, arrayJoin(notify) AS receiver, says, updated AS queued
    FROM incidents FINAL
) AS n
LEFT JOIN (SELECT * FROM delivery_outcomes FINAL) AS o
ON n.alert_id = o.alert_id AND n.revision = o.revision AND n.receiver = o.receiver;

CREATE OR REPLACE VIEW alerts (
    alert_id String COMMENT 'The incident, the same in every notification of it',
    status String COMMENT 'firing, resolved, or expired when its subject went away with no sign of recovery',
    alertname String COMMENT 'The rule that opened it, or that last raised its severity',
    severity String COMMENT 'critical, warning or info',
    symptoms Array(String) COMMENT 'Every rule that has fired in it, in order',
    cluster Nullable(String) COMMENT 'The cluster',
    job_id Nullable(String) COMMENT 'The job, as in `jobs`; null for an incident of a node',
    host Nullable(String) COMMENT 'The node, as in `nodes`; null for an incident of a job',
    user Nullable(String) COMMENT 'Who submitted the job',
    team Nullable(String) COMMENT 'The team, or the Slurm account',
    start DateTime64(6, 'UTC') COMMENT 'When the first symptom began',
    fired DateTime64(6, 'UTC') COMMENT 'When the incident was opened',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was resolved, or expired',
    updated DateTime64(6, 'UTC') COMMENT 'When it last changed',
    summary String COMMENT 'The gravest symptom, in a sentence',
    suspect_ranks Array(Int64) COMMENT 'Global ranks suspected',
    suspect_hosts Array(String) COMMENT 'Hosts suspected',
    suspect_gpus Array(String) COMMENT 'GPUs suspected',
    gpu_hours_lost_per_hour Nullable(Float64) COMMENT 'What each further hour of it costs',
    action String COMMENT 'What to do, with the command',
    resolution Nullable(String) COMMENT 'What ended it',
    silenced_until Nullable(DateTime64(6, 'UTC')) COMMENT 'When its silence expires',
    delivered Int64 COMMENT 'Notifications that a receiver accepted',
    failed_deliveries Int64 COMMENT 'Notifications that are being retried, or were given up',
    delivery_error Nullable(String) COMMENT 'The latest of those failures, with no address or key'
) COMMENT 'One incident of a job or a node'
AS SELECT i.*, ifNull(d.delivered, 0) AS delivered, ifNull(d.failed, 0) AS failed_deliveries, d.cause AS delivery_error
FROM (
    SELECT * EXCEPT (revision, says, notify, state) FROM incidents ORDER BY revision DESC LIMIT 1 BY alert_id
) AS i
LEFT JOIN (
    SELECT
        alert_id AS id, toInt64(countIf(status = 'delivered')) AS delivered,
        toInt64(countIf(status != 'delivered')) AS failed, argMax(concat(receiver, ': ', error), updated) AS cause
    FROM delivery_outcomes FINAL GROUP BY alert_id
) AS d ON i.alert_id = d.id;

CREATE OR REPLACE VIEW alert_silences (
    silence_id String COMMENT 'What `flopledger alerts silence --expire` takes',
    alertname Nullable(String) COMMENT 'The rule that it matches; null for any',
    cluster Nullable(String) COMMENT 'The cluster that it matches; null for any',
    team Nullable(String) COMMENT 'The team that it matches; null for any',
    job_id Nullable(String) COMMENT 'The job that it matches; null for any',
    host Nullable(String) COMMENT 'The node that it matches; null for any',
    start DateTime64(6, 'UTC') COMMENT 'When it was made',
    end DateTime64(6, 'UTC') COMMENT 'When it expires',
    author String COMMENT 'Who made it',
    reason String COMMENT 'Why',
    is_active Bool COMMENT 'True until it expires'
) COMMENT 'One silence'
AS SELECT * EXCEPT written, toBool(end > now64(6)) AS is_active FROM silences FINAL;

CREATE OR REPLACE VIEW alert_rules (
    alertname String COMMENT 'The rule',
    severity String COMMENT 'critical, warning or info',
    is_builtin Bool COMMENT 'False for a rule written as SQL in the settings',
    error Nullable(String) COMMENT 'Why its last evaluation failed'
) COMMENT 'One rule that the service runs'
AS SELECT rule.1 AS alertname, rule.2 AS severity, rule.3 AS is_builtin, rule.4 AS error
FROM analysis_state FINAL
ARRAY JOIN JSONExtract(value, 'Array(Tuple(String, String, Bool, Nullable(String)))') AS rule
WHERE name = 'alert_rules';
