-- Analyst: do we need more GPUs? The wait for a first start, by job size.
SELECT toUInt64(exp2(ceil(log2(gpus)))) AS up_to_gpus, count() AS started,
       medianExact(dateDiff('second', submit, start) AS wait_s) AS median_wait_s,
       quantileExact(0.95)(wait_s) AS p95_wait_s
FROM attempts
WHERE attempt = 1 AND gpus > 0 AND submit IS NOT NULL
GROUP BY up_to_gpus
ORDER BY up_to_gpus
