-- Run owner: where did the hours go, over all attempts? The parts sum to the whole.
SELECT entry, sum(gpu_seconds) / 3600 AS gpu_hours, gpu_hours / sum(gpu_hours) OVER () AS share
FROM ledger
WHERE job_id = {job:String}
GROUP BY entry
ORDER BY gpu_hours DESC, entry
