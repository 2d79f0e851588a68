-- Run owner: did my change help? Step times without warm-up and hangs, with their spread.
SELECT job_id, count() AS logged_steps,
       quantileExact(0.1)(step_s) AS p10_step_s,
       medianExact(step_s) AS median_step_s,
       quantileExact(0.9)(step_s) AS p90_step_s
FROM steps
WHERE job_id IN ({job:String}, {other:String}) AND pace = 'normal'
GROUP BY job_id
ORDER BY job_id = {other:String}
