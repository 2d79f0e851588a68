-- Every source gives rows of one shape. `amount` is seconds for an outage, GPU-hours for an attempt or a
-- finding, and GPUs for a place. `label` is a reason, state, kind, severity, verdict or GPU model.
CREATE OR REPLACE VIEW nodes (
    host String COMMENT 'The name in lower case and without its domain, so that all sources agree',
    clusters Array(String) COMMENT 'Clusters that have a node of this name; if several, the row sums them',
    gpus Nullable(Int64) COMMENT 'Its GPUs: the most that `places` or telemetry has shown in it',
    gpu_model Nullable(String) COMMENT 'The name that the driver gives them, or else the scheduler',
    down_since Nullable(DateTime64(6, 'UTC')) COMMENT 'Start of its oldest outage that neither a node_up nor a job has followed; null when there is none',
    down_reasons Array(String) COMMENT 'The reasons of its open outages',
    outages Int64 COMMENT 'Its rows in `node_outages`',
    down_s Float64 COMMENT 'Seconds out of service, with overlapping outages counted once',
    jobs Int64 COMMENT 'Jobs that held it',
    attempts Int64 COMMENT 'Attempts that held it',
    node_fail_attempts Int64 COMMENT 'Those that ended in NODE_FAIL, whichever of their nodes failed',
    gpu_hours Nullable(Float64) COMMENT 'Allocated GPU-hours, with each attempt split evenly over its nodes',
    last_held Nullable(DateTime64(6, 'UTC')) COMMENT 'End of the latest attempt on it, or its last evidence',
    findings Int64 COMMENT 'Findings that blame it',
    blamed_gpu_hours Nullable(Float64) COMMENT 'What those cost, with each split evenly over the nodes that it blames. A lemon_node adds nothing',
    last_blamed Nullable(DateTime64(6, 'UTC')) COMMENT 'When the latest of them was last seen',
    faults Int64 COMMENT 'Its rows in `faults` that do not blame an application',
    critical_faults Int64 COMMENT 'Those that call for taking it out of service',
    last_fault Nullable(DateTime64(6, 'UTC')) COMMENT 'The latest sign of any of those faults',
    failed_checks Int64 COMMENT 'Checks that it took part in, and that failed or were slow',
    is_lemon Bool COMMENT 'True when it fails jobs more often than its exposure explains'
) COMMENT 'One node, with its history over all jobs'
AS SELECT
    SHORT_HOST(name) AS host,
    arraySort(groupUniqArray(in_cluster)) AS clusters,
    arrayReduce('max', [
        nullIf(toInt64(uniqExactIf(id, source = 'gpu')), 0), toInt64(maxIf(amount, source = 'place'))
    ]) AS gpus,
    coalesce(maxIf(label, source = 'gpu'), maxIf(label, source = 'place')) AS gpu_model,
    minIf(began, source = 'outage' AND ended IS NULL) AS down_since,
    arraySort(groupUniqArrayIf(label, source = 'outage' AND ended IS NULL)) AS down_reasons,
    toInt64(countIf(source = 'outage')) AS outages,
    intervalLengthSumIf(
        toFloat64(ifNull(toUnixTimestamp64Micro(began), 0)),
        ifNull(toUnixTimestamp64Micro(began) + amount * 1e6, 0),
        source = 'outage'
    ) / 1e6 AS down_s,
    toInt64(uniqExactIf(id, source = 'attempt')) AS jobs,
    toInt64(countIf(source = 'attempt')) AS attempts,
    toInt64(countIf(source = 'attempt' AND ifNull(label, '') = 'NODE_FAIL')) AS node_fail_attempts,
    sumIf(amount, source = 'attempt') AS gpu_hours,
    maxIf(ended, source = 'attempt') AS last_held,
    toInt64(countIf(source = 'finding')) AS findings,
    sumIf(amount, source = 'finding') AS blamed_gpu_hours,
    maxIf(ended, source = 'finding') AS last_blamed,
    toInt64(countIf(source = 'fault')) AS faults,
    toInt64(countIf(source = 'fault' AND ifNull(label, '') = 'critical')) AS critical_faults,
    maxIf(ended, source = 'fault') AS last_fault,
    toInt64(countIf(source = 'check' AND ifNull(label, '') IN ('failed', 'slow'))) AS failed_checks,
    toBool(countIf(source = 'finding' AND ifNull(label, '') = 'lemon_node')) AS is_lemon
FROM (
    SELECT
        'outage' AS source, host AS name, cluster AS in_cluster, '' AS id, reason AS label,
        start AS began, back_by AS ended, down_s AS amount
    FROM node_outages
    UNION ALL
    SELECT 'attempt', arrayJoin(a.hosts), j.cluster, a.job_id, a.state, a.start, a.end, a.gpu_hours / length(a.hosts)
    FROM attempts AS a LEFT JOIN jobs AS j ON a.job_id = j.job_id
    UNION ALL
    SELECT 'finding', arrayJoin(hosts), NULL, '', kind, start, coalesce(end, start),
-- A lemon's cost is that of the attempts it failed, some of which have findings of their own.
        if(kind = 'lemon_node', NULL, cost_gpu_hours / length(hosts))
    FROM findings
    UNION ALL
    SELECT 'fault', assumeNotNull(host), NULL, '', severity, start, end, NULL
    FROM faults WHERE host IS NOT NULL AND blame != 'application'
    UNION ALL
    SELECT 'check', arrayJoin(hosts), NULL, '', verdict, NULL, NULL, NULL FROM checks
    UNION ALL
    SELECT 'place', if(host = '', name, host), nullIf(toString(cluster), ''), '', gpu_model, NULL, NULL, toFloat64(gpus)
    FROM place_facts
    WHERE kind IN ('slurm_node', 'kubernetes_node', 'machine') AND gpus IS NOT NULL
        AND stream IN (SELECT stream FROM streams)
    UNION ALL
    SELECT 'gpu', assumeNotNull(host), NULL, gpu, model, NULL, NULL, NULL
    FROM gpu_devices WHERE host != '' AND stream IN (SELECT stream FROM streams)
)
GROUP BY host
