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
    lost_gpu_hours_per_hour Nullable(Float64) COMMENT 'What each further hour of it costs',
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
) AS d ON i.alert_id = d.id
