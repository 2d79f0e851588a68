CREATE OR REPLACE VIEW reconciliation_daily (
    day Nullable(Date) COMMENT 'The UTC day; null for attempts with no dates',
    slurm_gpu_hours Float64 COMMENT 'GPUs times Elapsed, from Start on, straight from the records of Slurm',
    listed_gpu_hours Float64 COMMENT 'In the ledger, for the jobs that Slurm lists',
    unlisted_gpu_hours Float64 COMMENT 'In the ledger, for the jobs known only from other sources',
    priced_gpu_hours Float64 COMMENT 'Those of the ledger that have a price',
    unknown_gpu_hours Float64 COMMENT 'Those of the ledger with no evidence of what the GPUs did',
    cost Nullable(Float64) COMMENT 'The cost of priced_gpu_hours; null when none has a price',
    definitions Array(Int64) COMMENT 'The versions of the definitions under which its jobs were analysed'
) COMMENT 'One UTC day of the ledger, beside the hours that Slurm accounted for'
AS WITH
    86400000000 AS day_us,
    dumps AS (SELECT path FROM streams FINAL WHERE stream IN (SELECT stream FROM allocations))
SELECT
    if(n < 0, NULL, addDays(toDate('1970-01-01'), n)) AS day,
    sumIf(h, side = 'slurm') AS slurm_gpu_hours,
    sumIf(h, side = 'listed') AS listed_gpu_hours,
    sumIf(h, side = 'unlisted') AS unlisted_gpu_hours,
    sumIf(h, money IS NOT NULL) AS priced_gpu_hours,
    sumIf(h, is_unknown) AS unknown_gpu_hours,
    sum(money) AS cost,
    arraySort(groupUniqArrayIf(version, side != 'slurm')) AS definitions
FROM (
    WITH
        ifNull(toUnixTimestamp64Micro(start), -day_us) AS start_us,
        if(start IS NULL, start_us + 1, start_us + greatest(length_us, 1)) AS end_us,
        (least(end_us, (n + 1) * day_us) - greatest(start_us, n * day_us)) / (end_us - start_us) AS share
    SELECT
        intDiv(start_us, day_us) + arrayJoin(range(toUInt64(if(start IS NULL, 1, intDiv(end_us - 1, day_us) - intDiv(start_us, day_us) + 1)))) AS n,
        side, is_unknown, version, seconds * share / 3600 AS h, price * share AS money
    FROM (
-- Several dumps can hold one attempt, and the controller knows an array's task by two ids.
        SELECT
            'slurm' AS side, start, assumeNotNull(max(elapsed_s)) * 1000000 AS length_us,
            toFloat64(assumeNotNull(max(gpus) * max(elapsed_s))) AS seconds,
            CAST(NULL, 'Nullable(Float64)') AS price, false AS is_unknown, toInt64(0) AS version
        FROM allocations FINAL
        WHERE gpus > 0 AND elapsed_s > 0
        GROUP BY if(match(job, '^[0-9]+$'), ifNull(raw_id, job), job), start, if(start IS NULL, submit, NULL)
        UNION ALL
        SELECT
            if(j.is_listed, 'listed', 'unlisted'), p.start,
            ifNull(toUnixTimestamp64Micro(p.end) - toUnixTimestamp64Micro(p.start), 0),
            p.gpu_seconds, p.cost, toBool(p.entry = 'unknown'), j.definitions
        FROM ledger_periods AS p JOIN (
            SELECT job_id, definitions, arrayExists(path -> path IN (SELECT path FROM dumps), inputs) AS is_listed
            FROM result_jobs
            WHERE cityHash64(job_id, run) IN (SELECT cityHash64(job_id, run) FROM result_pointers FINAL)
        ) AS j ON p.job_id = j.job_id
    )
)
GROUP BY n;
