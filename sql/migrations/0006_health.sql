-- One row for each run of nccl-tests, and for each test and GPU of a run of `dcgmi diag`.
-- `check_id` is a digest of the run, so a copy of it in another file collapses. Runs can be
-- compared where `test` and `setup` agree; `figures` holds the value of each of `measures`.
CREATE TABLE IF NOT EXISTS check_runs (
    stream UInt64,
    check_id String,
    test String,
    gpu_index Nullable(Int64),
    tool LowCardinality(String),
    line Nullable(Int64),
    time Nullable(DateTime64(6, 'UTC')),
    hosts Array(String),
    setup String,
    status LowCardinality(String),
    errors Array(String),
    error_hosts Array(String),
    measures Array(String),
    figures Array(Float64),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree(stream)
ORDER BY (check_id, test, gpu_index)
SETTINGS allow_nullable_key = 1, fsync_after_insert = 1, fsync_part_directory = 1;

-- In the tables that follow, the analysis writes only the rows that changed, and retracts a row by
-- writing it again with `is_retracted`.
CREATE TABLE IF NOT EXISTS gpu_signals (
    node String,
    gpu String,
    name LowCardinality(String),
    time DateTime64(6, 'UTC'),
    since Nullable(DateTime64(6, 'UTC')),
    value Float64,
    detail String,
    stream UInt64,
    run UInt64,
    is_retracted Bool
) ENGINE = ReplacingMergeTree(run)
PARTITION BY toYYYYMM(time)
ORDER BY (gpu, name, time, value)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_faults (
    fault_id String,
    host Nullable(String),
    gpus Array(String),
    kind String,
    code Nullable(Int64),
    codes Array(Int64),
    blame String,
    severity String,
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    records Int64,
    is_standing Bool,
    is_live Bool,
    repaired Nullable(DateTime64(6, 'UTC')),
    summary String,
    evidence Array(String),
    action String,
    jobs Array(String),
    attempts_ended Int64,
    lost_gpu_hours Nullable(Float64),
    run UInt64,
    is_retracted Bool
) ENGINE = ReplacingMergeTree(run)
ORDER BY fault_id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_checks (
    check_id String,
    tool String,
    test String,
    hosts Array(String),
    time Nullable(DateTime64(6, 'UTC')),
    verdict String,
    bus_gb_per_s Nullable(Float64),
    of_peers Nullable(Float64),
    of_history Nullable(Float64),
    detail Nullable(String),
    path String,
    run UInt64,
    is_retracted Bool
) ENGINE = ReplacingMergeTree(run)
ORDER BY check_id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_reliability (
    fleet String,
    cluster Nullable(String),
    provider Nullable(String),
    start DateTime64(6, 'UTC'),
    end DateTime64(6, 'UTC'),
    nodes Int64,
    node_days Float64,
    failures Int64,
    failures_per_1000_node_days Nullable(Float64),
    failures_per_1000_node_days_low Nullable(Float64),
    failures_per_1000_node_days_high Nullable(Float64),
    mtbf_h Nullable(Float64),
    mtbf_h_low Nullable(Float64),
    mtbf_h_high Nullable(Float64),
    median_repair_h Nullable(Float64),
    median_repair_h_low Nullable(Float64),
    median_repair_h_high Nullable(Float64),
    repairs Int64,
    mean_repair_h Nullable(Float64),
    gpu_hours Nullable(Float64),
    interruptions Int64,
    gpu_hours_per_interruption Nullable(Float64),
    gpu_hours_per_interruption_low Nullable(Float64),
    gpu_hours_per_interruption_high Nullable(Float64),
    notes Array(String),
    run UInt64,
    is_retracted Bool
) ENGINE = ReplacingMergeTree(run)
ORDER BY fleet
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE OR REPLACE VIEW faults (
    fault_id String COMMENT 'The incident. It stays the same as more lines follow',
    host Nullable(String) COMMENT 'The node, as in `nodes`; null when no input names it',
    gpus Array(String) COMMENT 'The GPUs at fault, as in `gpus`',
    kind String COMMENT 'xid, sxid, off_bus, ecc, row_remap, silent, thermal, power, pcie or nvlink',
    code Nullable(Int64) COMMENT 'The Xid or SXid that best explains the rest',
    codes Array(Int64) COMMENT 'Every distinct Xid and SXid of the incident',
    blame String COMMENT 'hardware, application or unknown',
    severity String COMMENT 'critical: take the node out of service. warning: it can run, and needs a look. info: nothing to do on the node',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'Its first sign; null when that has no date',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'Its latest sign, which is not its repair',
    records Int64 COMMENT 'Kernel lines and changes of telemetry that it stands for',
    is_standing Bool COMMENT 'True when it began at an unknown time before start. It then blames no job',
    is_live Bool COMMENT 'True when a collector sent it, and false when it came from a file',
    repaired Nullable(DateTime64(6, 'UTC')) COMMENT 'When the node next came back into service, or the silent GPU was heard again',
    summary String COMMENT 'The fault, in a sentence',
    evidence Array(String) COMMENT 'What it rests on',
    action String COMMENT 'What to do',
    jobs Array(String) COMMENT 'Jobs that have a finding for it',
    attempts_ended Int64 COMMENT 'Attempts that it ended',
    lost_gpu_hours Nullable(Float64) COMMENT 'What those findings cost'
) COMMENT 'One incident of the GPUs or switches of one node, however many lines it printed'
AS SELECT * EXCEPT (run, is_retracted) FROM result_faults FINAL WHERE NOT is_retracted;

CREATE OR REPLACE VIEW checks (
    check_id String COMMENT 'The run',
    tool String COMMENT 'nccl_tests or dcgm_diag',
    test String COMMENT 'The collective, or the tests of the diagnostic',
    hosts Array(String) COMMENT 'The nodes that took part, as in `nodes`',
    time Nullable(DateTime64(6, 'UTC')) COMMENT 'When it ran, if its output or its path says',
    verdict String COMMENT 'passed, warned, failed, slow, or incomplete when it shows nothing about the hardware',
    bus_gb_per_s Nullable(Float64) COMMENT 'Bus bandwidth at the largest message size',
    of_peers Nullable(Float64) COMMENT 'Its speed over the median of like runs on other nodes; null with too few',
    of_history Nullable(Float64) COMMENT 'Its speed over that of like runs on the same nodes; null with none',
    detail Nullable(String) COMMENT 'Why it did not pass',
    path String COMMENT 'The file that holds it'
) COMMENT 'One run of an active health check'
AS SELECT * EXCEPT (run, is_retracted) FROM result_checks FINAL WHERE NOT is_retracted;

CREATE OR REPLACE VIEW reliability (
    fleet String COMMENT 'The cluster and the provider, as one key',
    cluster Nullable(String) COMMENT 'The cluster',
    provider Nullable(String) COMMENT 'Who supplies its nodes',
    start DateTime64(6, 'UTC') COMMENT 'The first evidence of any of its nodes',
    end DateTime64(6, 'UTC') COMMENT 'The latest',
    nodes Int64 COMMENT 'Nodes that an attempt or a node event names',
    node_days Float64 COMMENT 'Days for which they were watched, summed',
    failures Int64 COMMENT 'Unplanned outages, and the critical faults and node failures of attempts that no outage accounts for',
    failures_per_1000_node_days Nullable(Float64) COMMENT 'failures over node_days, times 1,000',
    failures_per_1000_node_days_low Nullable(Float64) COMMENT 'Lower end of its exact 95% Poisson interval',
    failures_per_1000_node_days_high Nullable(Float64) COMMENT 'Upper end',
    mtbf_h Nullable(Float64) COMMENT 'Mean hours between failures of one node; divide by the nodes of a job. Null with no failure',
    mtbf_h_low Nullable(Float64) COMMENT 'Lower end of its 95% interval',
    mtbf_h_high Nullable(Float64) COMMENT 'Upper end; null with no failure',
    median_repair_h Nullable(Float64) COMMENT 'Median hours from node_down to node_up, over the repairs',
    median_repair_h_low Nullable(Float64) COMMENT 'Lower end of its distribution-free 95% interval; null with fewer than six repairs',
    median_repair_h_high Nullable(Float64) COMMENT 'Upper end',
    repairs Int64 COMMENT 'Unplanned outages that have ended',
    mean_repair_h Nullable(Float64) COMMENT 'Their mean length in hours',
    gpu_hours Nullable(Float64) COMMENT 'Allocated GPU-hours of the attempts',
    interruptions Int64 COMMENT 'Attempts that a node or its hardware ended',
    gpu_hours_per_interruption Nullable(Float64) COMMENT 'gpu_hours over interruptions; null with none',
    gpu_hours_per_interruption_low Nullable(Float64) COMMENT 'Lower end of its 95% interval',
    gpu_hours_per_interruption_high Nullable(Float64) COMMENT 'Upper end; null with no interruption',
    notes Array(String) COMMENT 'What to know before trusting these figures'
) COMMENT 'How often the nodes of one cluster and provider fail, and how long they stay down'
AS SELECT * EXCEPT (run, is_retracted) FROM result_reliability FINAL WHERE NOT is_retracted;

CREATE OR REPLACE VIEW node_history (
    host String COMMENT 'The node, as in `nodes`',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'When it began',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'When it ended, or was last seen',
    source String COMMENT 'outage, fault, check, attempt for one that was interrupted, or finding',
    kind String COMMENT 'planned or unplanned, the kind of fault or finding, the verdict, or the cause',
    job_id Nullable(String) COMMENT 'The job, for an attempt or its finding',
    summary String COMMENT 'What happened'
) COMMENT 'One thing that happened to one node'
AS SELECT
    if(match(name, '^[0-9]+\\.'), name, lower(splitByChar('.', name)[1])) AS host,
    start, end, source, kind, job_id, summary
FROM (
    SELECT
        host AS name, toNullable(start) AS start, end, 'outage' AS source,
        if(is_planned, 'planned', 'unplanned') AS kind, CAST(NULL, 'Nullable(String)') AS job_id,
        reason AS summary
    FROM node_outages
    UNION ALL
    SELECT assumeNotNull(f.host), f.start, f.end, 'fault', f.kind, NULL, f.summary FROM faults AS f WHERE f.host IS NOT NULL
    UNION ALL
    SELECT arrayJoin(hosts), time, time, 'check', verdict, NULL, concat(test, ifNull(concat(': ', detail), '')) FROM checks
    UNION ALL
    SELECT arrayJoin(a.hosts), a.start, a.end, 'attempt', ifNull(a.cause, 'unknown'), a.job_id, coalesce(a.cause_detail, a.state, '')
    FROM attempts AS a WHERE a.is_interruption
    UNION ALL
    SELECT arrayJoin(f.hosts), f.start, f.end, 'finding', f.kind, f.job_id, f.summary
    FROM findings AS f WHERE f.kind NOT IN ('gpu_fault', 'failed_check')
);

CREATE OR REPLACE VIEW nodes (
    host String COMMENT 'The name in lower case and without its domain, so that all sources agree',
    clusters Array(String) COMMENT 'Clusters that have a node of this name; if several, the row sums them',
    gpus Nullable(Int64) COMMENT 'Its GPUs: the most that `places` or telemetry has shown in it',
    gpu_model Nullable(String) COMMENT 'The name that the driver gives them, or else the scheduler',
    down_since Nullable(DateTime64(6, 'UTC')) COMMENT 'Start of its oldest open outage; null when none is known',
    down_reasons Array(String) COMMENT 'The reasons of its open outages',
    outages Int64 COMMENT 'Its rows in `node_outages`',
    down_s Float64 COMMENT 'Seconds out of service, with overlapping outages counted once',
    jobs Int64 COMMENT 'Jobs that held it',
    attempts Int64 COMMENT 'Attempts that held it',
    node_fail_attempts Int64 COMMENT 'Those that ended in NODE_FAIL, whichever of their nodes failed',
    gpu_hours Nullable(Float64) COMMENT 'Allocated GPU-hours, with each attempt split evenly over its nodes',
    last_held Nullable(DateTime64(6, 'UTC')) COMMENT 'End of the latest attempt on it, or its last evidence',
    findings Int64 COMMENT 'Findings that blame it',
    blamed_gpu_hours Nullable(Float64) COMMENT 'What those cost, with each split evenly over the nodes that it blames. A lemon_node, and a hang that a gpu_fault prices, add nothing',
    last_blamed Nullable(DateTime64(6, 'UTC')) COMMENT 'When the latest of them was last seen',
    faults Int64 COMMENT 'Its rows in `faults` that do not blame an application',
    critical_faults Int64 COMMENT 'Those that call for taking it out of service',
    last_fault Nullable(DateTime64(6, 'UTC')) COMMENT 'The latest sign of any of those faults',
    failed_checks Int64 COMMENT 'Checks that it took part in, and that failed or were slow',
    is_lemon Bool COMMENT 'True when it fails jobs more often than its exposure explains'
) COMMENT 'One node, with its history over all jobs'
AS SELECT
    if(match(name, '^[0-9]+\\.'), name, lower(splitByChar('.', name)[1])) AS host,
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
        start AS began, end AS ended, down_s AS amount
    FROM node_outages
    UNION ALL
    SELECT 'attempt', arrayJoin(a.hosts), j.cluster, a.job_id, a.state, a.start, a.end, a.gpu_hours / length(a.hosts)
    FROM attempts AS a LEFT JOIN jobs AS j ON a.job_id = j.job_id
    UNION ALL
    SELECT 'finding', arrayJoin(hosts), NULL, '', kind, start, coalesce(end, start),
-- A lemon's cost is that of the attempts it failed, some of which have findings of their own,
-- and a fault that ended an attempt prices the stall of its hang too.
        if(kind = 'lemon_node' OR (kind = 'hang' AND attempt IS NOT NULL), NULL, cost_gpu_hours / length(hosts))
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
GROUP BY host;
