-- On call: which node is it, and has it done this before?
SELECT host, findings, round(blamed_gpu_hours, 2) AS lost_gpu_hours, outages, node_fail_attempts,
       attempts, down_since, down_reasons
FROM nodes
WHERE findings + outages > 0
ORDER BY blamed_gpu_hours DESC NULLS LAST, outages DESC, host
LIMIT 20
