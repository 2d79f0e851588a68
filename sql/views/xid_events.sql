-- The gauge keeps its code until another replaces it, so only a change is news. Newer exporters have
-- no such series until the first error, so its appearing after a whole scrape without it is one too.
CREATE OR REPLACE VIEW xid_events (
    gpu String COMMENT 'The GPU, as in `gpus`',
    time Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was logged or first sampled; null when the line has no year',
    code Int64 COMMENT 'The Xid',
    source String COMMENT 'kernel, or gauge for a change that no kernel line of the five minutes before explains',
    message String COMMENT 'What follows the code in a kernel line'
) COMMENT 'One kernel Xid line, or one change of the Xid gauge'
AS SELECT gpu, time, code, 'kernel' AS source, message FROM kernel_xids WHERE kind = 'xid'
UNION ALL
SELECT c.gpu AS gpu, c.time AS time, c.code AS code, 'gauge' AS source, '' AS message
FROM (
    SELECT
        gpu, time, toInt64(ifNull(max(xid), -1)) AS code,
        anyLast(toInt64(max(xid))) OVER (PARTITION BY gpu ORDER BY time ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS earlier,
        min(time) OVER (PARTITION BY gpu, max(stream)) AS watched_from
    FROM gpu_samples FINAL
    WHERE page = 0 AND stream IN (SELECT stream FROM streams)
        AND gpu IN (SELECT gpu FROM gpu_samples WHERE xid > 0)
    GROUP BY gpu, time
) AS c
LEFT JOIN (
    SELECT gpu, code, groupArray(time) AS times FROM kernel_xids WHERE kind = 'xid' GROUP BY gpu, code
) AS k ON c.gpu = k.gpu AND c.code = k.code
WHERE c.code > 0
    AND ifNull(c.earlier != c.code, c.watched_from <= c.time - INTERVAL 10 SECOND)
    AND NOT arrayExists(logged -> dateDiff('second', logged, c.time) BETWEEN -30 AND 300, k.times)
