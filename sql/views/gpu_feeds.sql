CREATE OR REPLACE VIEW gpu_feeds (
    host String COMMENT 'The node, as in `nodes`',
    gpus Int64 COMMENT 'GPUs whose metrics it has sent',
    usual_gap_s Nullable(Float64) COMMENT 'Mean seconds between the samples of a GPU',
    last_sample Nullable(DateTime64(6, 'UTC')) COMMENT 'Its latest sample',
    last_received DateTime64(6, 'UTC') COMMENT 'When the service last received one'
) COMMENT 'Internal. One node that sends GPU metrics to the service'
AS SELECT
    SHORT_HOST(t.host) AS host,
    toInt64(uniqExact(s.gpu)) AS gpus,
    dateDiff('second', min(s.start), max(s.end)) / nullIf(greatest(sum(s.samples) / gpus - 1, 0), 0) AS usual_gap_s,
    max(s.end) AS last_sample, toDateTime64(max(s.received), 6, 'UTC') AS last_received
FROM spans AS s
JOIN (SELECT DISTINCT stream, host FROM streams WHERE is_live AND format = 'gpu_metrics' AND host != '') AS t ON s.stream = t.stream
WHERE s.source = 'gpu_samples'
GROUP BY host
