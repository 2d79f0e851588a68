-- Run owner: since which step is it slower, and did a restart come with it?
SELECT attempt, intDiv(step - 1, 100) * 100 + 1 AS from_step,
       medianExact(step_s) AS median_step_s,
       median_step_s / lagInFrame(median_step_s) OVER (ORDER BY attempt, from_step) AS times_previous
FROM steps
WHERE job_id = {job:String} AND pace = 'normal'
GROUP BY attempt, from_step
ORDER BY attempt, from_step
