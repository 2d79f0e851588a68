-- What was each job's goodput between two times, and whose fault was the rest?
WITH
    parseDateTime64BestEffort({since:String}, 6, 'UTC') AS since,
    parseDateTime64BestEffort({until:String}, 6, 'UTC') AS until,
    gpu_seconds / 3600 * dateDiff('microsecond', greatest(start, since), least(end, until))
        / dateDiff('microsecond', start, end) AS hours
SELECT
    job_id,
    sum(hours) AS gpu_hours,
    sum(if(entry = 'productive', hours, 0)) / nullIf(sumIf(hours, entry != 'unknown'), 0) AS goodput,
    sum(if(charged_to = 'provider', hours, 0)) AS provider_gpu_hours,
    sum(if(charged_to = 'platform', hours, 0)) AS platform_gpu_hours,
    sum(if(charged_to = 'user', hours, 0)) AS user_gpu_hours
FROM ledger_periods
WHERE start < until AND end > since
GROUP BY job_id
ORDER BY gpu_hours DESC
