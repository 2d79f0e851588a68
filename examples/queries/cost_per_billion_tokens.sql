-- Analyst: is the comparison fair? The cost of tokens that were kept, for equal model, precision
-- and scale. A row with no match under another provider compares with nothing.
SELECT model, precision, gpus, provider,
       sum(cost) / sum(kept_tokens) * 1e9 AS cost_per_billion_tokens,
       count() OVER (PARTITION BY model, precision, gpus) > 1 AS has_match
FROM jobs
JOIN (
    SELECT job_id, sum(tokens * kept_steps / steps) AS kept_tokens FROM steps GROUP BY job_id
) AS kept USING job_id
WHERE kept_tokens > 0 AND cost IS NOT NULL AND model IS NOT NULL
GROUP BY model, precision, gpus, provider
ORDER BY model, precision, gpus, provider
