CREATE OR REPLACE VIEW reconciliation_daily (
    day Nullable(Date) COMMENT 'The UTC day; null for attempts with no dates',
    slurm_gpu_hours Float64 COMMENT 'GPUs times Elapsed, from Start on, straight from the records of Slurm',
    runaway_gpu_hours Float64 COMMENT 'Those of them past the time limit of a runaway job, which the ledger leaves out',
    listed_gpu_hours Float64 COMMENT 'In the ledger, for the jobs that Slurm lists',
    unlisted_gpu_hours Float64 COMMENT 'In the ledger, for the jobs known only from other sources',
    priced_gpu_hours Float64 COMMENT 'Those of the ledger that have a price',
    unknown_gpu_hours Float64 COMMENT 'Those of the ledger with no evidence of what the GPUs did',
    cost Nullable(Float64) COMMENT 'The cost of priced_gpu_hours; null when none has a price',
    definitions Array(Int64) COMMENT 'The versions of the definitions under which its jobs were analysed'
) COMMENT 'One UTC day of the ledger, beside the hours that Slurm accounted for'
AS SELECT
    day,
    sumIf(h, side IN ('slurm', 'runaway')) AS slurm_gpu_hours,
    sumIf(h, side = 'runaway') AS runaway_gpu_hours,
    sumIf(h, side = 'listed') AS listed_gpu_hours,
    sumIf(h, side = 'unlisted') AS unlisted_gpu_hours,
    sumIf(h, money IS NOT NULL) AS priced_gpu_hours,
    sumIf(h, is_unknown) AS unknown_gpu_hours,
    sum(money) AS cost,
    arraySort(groupUniqArrayIf(version, side IN ('listed', 'unlisted'))) AS definitions
FROM (
    SELECT
        d.day AS day, if(j.is_listed, 'listed', 'unlisted') AS side, d.gpu_seconds / 3600 AS h,
        d.cost AS money, toBool(d.entry = 'unknown') AS is_unknown, j.definitions AS version
    FROM ledger_days AS d GLOBAL JOIN (
        WITH dumps AS (SELECT path FROM streams FINAL WHERE stream IN (SELECT stream FROM allocations))
        SELECT job_id, definitions, arrayExists(path -> path IN (SELECT path FROM dumps), inputs) AS is_listed
        FROM jobs
    ) AS j ON d.job_id = j.job_id
    UNION ALL
-- Slurm's side shares nothing with the ledger, not even its cut at midnight, since it is the check on it.
    SELECT
        if(start IS NULL, NULL, toDate('1970-01-01') + n), part.1,
        held * if(start IS NULL, to_s - from_s, least(to_s, (n + 1) * 86400.0) - greatest(from_s, n * 86400.0)) / 3600,
        NULL, false, 0
    FROM (
        SELECT
            start, held, arrayJoin([('slurm', 0, billed_s), ('runaway', billed_s, ran_s)]) AS part,
            ifNull(toFloat64(start), 0) + part.2 AS from_s, ifNull(toFloat64(start), 0) + part.3 AS to_s,
            arrayJoin(if(start IS NULL, [0], range(toInt64(floor(from_s / 86400)), toInt64(ceil(to_s / 86400))))) AS n
        FROM (
-- Several dumps can hold one attempt, and the controller knows an array's task by two ids.
-- A runaway is one that every dump shows running, and for over a day past its time limit.
            SELECT
                start, assumeNotNull(max(gpus)) AS held, assumeNotNull(max(elapsed_s)) AS ran_s,
                ifNull(nullIf(max(time_limit_s), 0), ran_s) AS limit_s,
                if(min(ifNull(state, '') = 'RUNNING') AND ran_s > limit_s + 86400, limit_s, ran_s) AS billed_s
            FROM (
                SELECT
                    start, gpus, elapsed_s, time_limit_s, state, toString(cluster) AS named,
                    if(match(job, '^[0-9]+$'), ifNull(raw_id, job), job) AS id,
                    if(start IS NULL, submit, NULL) AS submitted,
                    max(named) OVER (PARTITION BY id, start, submitted) AS any_named
                FROM allocations FINAL WHERE gpus > 0 AND elapsed_s > 0
            )
-- Two clusters can use one id, and some dumps name no cluster.
            GROUP BY id, start, submitted, if(named = '', any_named, named)
        )
    )
    WHERE to_s > from_s
)
GROUP BY day
