-- Run owner: what did each restart cost? Noticing, redoing, queueing and starting again.
WITH spent AS (
    SELECT attempt,
           sumIf(gpu_seconds, entry = 'stall') / 3600 AS stall_gpu_hours,
           sumIf(gpu_seconds, entry = 'lost_work') / 3600 AS lost_work_gpu_hours,
           sumIf(gpu_seconds, entry IN ('startup', 'restore')) / 3600 AS start_gpu_hours
    FROM ledger
    WHERE job_id = {job:String}
    GROUP BY attempt
), tries AS (
    SELECT * FROM attempts LEFT JOIN spent USING attempt WHERE job_id = {job:String}
)
SELECT ended.attempt AS attempt, ended.state AS cause,
       ended.stall_gpu_hours AS stall_gpu_hours,
       ended.lost_work_gpu_hours AS lost_work_gpu_hours,
       if(ended.last_step < resumed.first_step, 0, ended.last_step - resumed.first_step + 1) AS steps_redone,
       dateDiff('second', ended.end, resumed.start) AS queue_s,
       resumed.start_gpu_hours AS restart_gpu_hours
FROM tries AS ended
JOIN tries AS resumed ON resumed.attempt = ended.attempt + 1
ORDER BY attempt
