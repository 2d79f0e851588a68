CREATE OR REPLACE VIEW queue_waits (
    month Date COMMENT 'The first day of the UTC month in which the attempts started',
    cluster Nullable(String) COMMENT 'The cluster, as in `jobs`',
    up_to_gpus Int64 COMMENT 'Their size, rounded up to a power of two',
    is_restart Bool COMMENT 'False for the first attempt of a job',
    attempts Int64 COMMENT 'Attempts whose wait is known',
    wait_s Float64 COMMENT 'The sum of their waits; over several rows, divide it by the sum of attempts',
    median_wait_s Float64 COMMENT 'The median wait, for this row',
    p95_wait_s Float64 COMMENT 'The 95th percentile, for this row',
    waiting_gpu_hours Float64 COMMENT 'Each wait times the GPUs asked for'
) COMMENT 'How long jobs of one size waited for their GPUs in one month'
AS SELECT
    toStartOfMonth(assumeNotNull(a.start), 'UTC') AS month, j.cluster AS cluster,
    toInt64(exp2(ceil(log2(assumeNotNull(a.gpus))))) AS up_to_gpus, toBool(a.attempt > 1) AS is_restart,
    toInt64(count()) AS attempts, sum(assumeNotNull(a.queue_s) AS waited_s) AS wait_s,
    quantileExactInclusive(0.5)(waited_s) AS median_wait_s, quantileExactInclusive(0.95)(waited_s) AS p95_wait_s,
    sum(waited_s * assumeNotNull(a.gpus)) / 3600 AS waiting_gpu_hours
FROM attempts AS a GLOBAL LEFT JOIN (SELECT job_id, cluster FROM jobs) AS j ON a.job_id = j.job_id
WHERE a.gpus > 0 AND a.queue_s IS NOT NULL AND a.start IS NOT NULL
GROUP BY month, cluster, up_to_gpus, is_restart
