-- `as_of` is the latest time that the store knows of. `next_up` is the node_up that ends a node_down, so
-- the node_down events that share one are one outage.
CREATE OR REPLACE VIEW node_outages (
    host String COMMENT 'The node, as in `nodes`',
    cluster Nullable(String) COMMENT 'The cluster that its events name',
    reason String COMMENT 'Why it was taken out, in the words of the scheduler',
    start DateTime64(6, 'UTC') COMMENT 'The first node_down with this reason',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'The next node_up with this reason, or with none; null when there has been none',
    down_s Float64 COMMENT 'Seconds from start to back_by, or else to the latest event or attempt in the store',
    provider Nullable(String) COMMENT 'The provider that its node_down names',
    is_planned Bool COMMENT 'True when the reason speaks of maintenance, an upgrade or scaling, and of no fault',
    back_by Nullable(DateTime64(6, 'UTC')) COMMENT 'end, or else the start of the first job that was then scheduled on the node; null while it is still down'
) COMMENT 'One stretch of a node out of service for one reason. Those with different reasons can overlap'
AS WITH (
    SELECT max(latest) FROM (
        SELECT toNullable(max(time)) AS latest FROM job_events
        WHERE stream IN (SELECT stream FROM streams)
        UNION ALL SELECT max(end) FROM attempts
    )
) AS as_of, (
-- No outage that is still open began before this, which spares reading the jobs that did.
    SELECT minOrNull(time) FROM (
        SELECT
            time, event,
            countIf(event = 'node_up') OVER (PARTITION BY cluster, hosts, reason ORDER BY time DESC)
                + countIf(event = 'node_up' AND reason = '') OVER (PARTITION BY cluster, hosts ORDER BY time DESC) AS returns
        FROM job_events
        WHERE job = '' AND event IN ('node_down', 'node_up') AND stream IN (SELECT stream FROM streams)
    )
    WHERE event = 'node_down' AND returns = 0
) AS open_since
SELECT
    host, nullIf(named_cluster, '') AS cluster, reason, min(time) AS start, next_up AS end,
    dateDiff('microsecond', start, coalesce(back_by, as_of, start)) / 1e6 AS down_s,
    max(named_provider) AS provider,
    toBool(
        match(reason, '(?i)\\b(maint|planned|scheduled|upgrad|reserv|reimag|decommis|scale.?down|power(ed|ing)?.?(down|sav))')
        AND NOT match(reason, '(?i)fail|error|fault|xid|ecc|unexpected|not respond')
    ) AS is_planned,
    coalesce(end, arrayReduce('minOrNull', arrayFilter(
        (job_start, job_cluster) -> job_start > start + INTERVAL 1 MINUTE
            AND (job_cluster IN ('', lowerUTF8(named_cluster)) OR named_cluster = ''),
        any(job_starts), any(job_clusters)
    ))) AS back_by
FROM (
    SELECT
        host, named_cluster, named_provider, reason, time, event,
        arrayReduce('min', [
            min(if(event = 'node_up', time, NULL))
                OVER (PARTITION BY named_cluster, host, reason ORDER BY time DESC),
            min(if(event = 'node_up' AND reason = '', time, NULL))
                OVER (PARTITION BY named_cluster, host ORDER BY time DESC)
        ]) AS next_up
    FROM (
-- Each item of a Slurm host list, such as r[1-2]n[08-10,12], is the product of its pieces.
        SELECT
            toString(cluster) AS named_cluster, provider AS named_provider, reason, time, event,
            arrayJoin(extractAll(hosts, '(?:[^,\\s\\[\\]]|\\[[^\\]]*\\])+')) AS item,
            arrayJoin(arrayFold(
                (names, choices) -> arrayFlatten(arrayMap(n -> arrayMap(c -> concat(n, c), choices), names)),
                arrayMap(
                    piece -> if(startsWith(piece, '['), arrayFlatten(arrayMap(
                        ends -> arrayMap(
                            n -> leftPad(toString(n), greatest(length(ends[1]), length(toString(n))), '0'),
                            range(toUInt64(ends[1]), toUInt64(ends[-1]) + 1)
                        ),
                        arrayMap(r -> splitByChar('-', r), extractAll(if(startsWith(piece, '['), piece, ''), '[0-9-]+'))
                    )), [piece]),
                    extractAll(item, '\\[[^\\]]*\\]|[^\\[]+')
                ),
                ['']
            )) AS name,
            SHORT_HOST(name) AS host
        FROM job_events
        WHERE job = '' AND event IN ('node_down', 'node_up') AND stream IN (SELECT stream FROM streams)
    )
) AS events
-- A saved listing never says that a node came back, but a scheduler starts no job on one that is out.
GLOBAL LEFT JOIN (
    WITH arrayJoin(a.hosts) AS own
    SELECT
        SHORT_HOST(own) AS held_host,
        groupArray(assumeNotNull(a.start)) AS job_starts, groupArray(lowerUTF8(ifNull(j.cluster, ''))) AS job_clusters
    FROM attempts AS a GLOBAL JOIN (SELECT job_id, cluster FROM jobs) AS j ON a.job_id = j.job_id
    WHERE a.attempt = 1 AND a.queue_s IS NOT NULL AND a.start > open_since
    GROUP BY held_host
) AS scheduled ON if(events.next_up IS NULL, events.host, '') = scheduled.held_host
WHERE event = 'node_down'
GROUP BY host, named_cluster, reason, next_up
