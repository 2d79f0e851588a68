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
    SHORT_HOST(name) AS host,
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
)
