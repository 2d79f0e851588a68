CREATE OR REPLACE VIEW ledger_days (
    day Nullable(Date) COMMENT 'The UTC day; null for attempts with no dates, so that the sums are those of `ledger`',
    job_id String COMMENT 'The job, as in `jobs`',
    attempt Int64 COMMENT 'The attempt, counted from 1',
    entry LowCardinality(String) COMMENT 'The entry, as in `ledger`',
    charged_to LowCardinality(Nullable(String)) COMMENT 'provider, platform, user or unknown; null for productive time',
    gpu_seconds Float64 COMMENT 'GPU-seconds of the period on this day',
    cost Nullable(Float64) COMMENT 'The same at the price of a GPU-hour'
) COMMENT 'Internal. The part of a row of `ledger_periods` that lies in one day'
AS WITH
    86400000000 AS day_us,
    ifNull(toUnixTimestamp64Micro(p.start), 0) AS start_us,
    if(p.start IS NULL, 1, greatest(ifNull(toUnixTimestamp64Micro(p.end), 0), start_us + 1)) AS end_us,
    arrayJoin(range(intDiv(start_us, day_us), intDiv(end_us - 1, day_us) + 1)) AS n,
    (least(end_us, (n + 1) * day_us) - greatest(start_us, n * day_us)) / (end_us - start_us) AS share
SELECT
    if(p.start IS NULL, NULL, toDate('1970-01-01') + n) AS day, job_id, attempt, entry, charged_to,
    p.gpu_seconds * share AS gpu_seconds, p.cost * share AS cost
FROM result_ledger_periods AS p
WHERE IS_CURRENT_RUN
