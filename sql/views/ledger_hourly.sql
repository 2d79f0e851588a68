CREATE OR REPLACE VIEW ledger_hourly (
    hour Nullable(DateTime('UTC')) COMMENT 'Start of the UTC hour; null for attempts with no dates, so that the sums are those of `ledger`',
    job_id String COMMENT 'The job, as in `jobs`',
    attempt Int64 COMMENT 'The attempt, counted from 1',
    entry String COMMENT 'The entry, as in `ledger`',
    charged_to Nullable(String) COMMENT 'provider, platform, user or unknown; null for productive time',
    gpu_seconds Float64 COMMENT 'GPU-seconds under this entry in this hour',
    cost Nullable(Float64) COMMENT 'The same at the price of a GPU-hour'
) COMMENT 'One entry of an attempt in one hour'
AS SELECT
    p.hour AS hour, p.job_id AS job_id, p.attempt AS attempt, p.entry AS entry, p.charged_to AS charged_to,
    sum(p.gpu_seconds * p.share) AS gpu_seconds, sum(p.cost * p.share) AS cost
FROM (
    WITH
        3600000000 AS hour_us,
        ifNull(toUnixTimestamp64Micro(start), 0) AS start_us,
        ifNull(toUnixTimestamp64Micro(end), 1) AS end_us
    SELECT
        job_id, attempt, entry, charged_to, gpu_seconds, cost,
        arrayJoin(range(intDiv(start_us, hour_us), intDiv(end_us - 1, hour_us) + 1)) AS n,
        if(start IS NULL, NULL, toDateTime(n * 3600, 'UTC')) AS hour,
        (least(end_us, (n + 1) * hour_us) - greatest(start_us, n * hour_us)) / (end_us - start_us) AS share
    FROM ledger_periods
) AS p
GROUP BY hour, job_id, attempt, entry, charged_to
