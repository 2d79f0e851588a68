-- Run owner: how often should I checkpoint? Young's interval, sqrt(2 x save time x MTBF), from the
-- failures of this job and the seconds that one save blocks it.
SELECT countIf(state IN ('FAILED', 'NODE_FAIL', 'BOOT_FAIL', 'OUT_OF_MEMORY')) AS failures,
       sum(dateDiff('second', start, end)) / nullIf(failures, 0) AS mtbf_s,
       sqrt(2 * {save_s:Float64} * mtbf_s) AS interval_s
FROM attempts
WHERE job_id = {job:String}
