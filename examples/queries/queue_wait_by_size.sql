-- Analyst: do we need more GPUs? The mean wait for a first start, by job size.
SELECT up_to_gpus, sum(attempts) AS started, sum(wait_s) / started AS mean_wait_s,
       max(p95_wait_s) AS worst_monthly_p95_s
FROM queue_waits
WHERE NOT is_restart
GROUP BY up_to_gpus
ORDER BY up_to_gpus
