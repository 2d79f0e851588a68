-- On call: culprit or victim? The findings that cost most, with their evidence and the next step.
SELECT job_id, kind, ranks, hosts, confidence, round(cost_gpu_hours, 2) AS lost_gpu_hours,
       evidence, action
FROM findings
ORDER BY cost_gpu_hours DESC NULLS LAST
LIMIT 20
