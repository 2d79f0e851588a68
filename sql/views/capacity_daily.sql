-- `amounts` are stretches from `from_s` to `to_s` of `weight` GPUs that cost `money` an hour. `what` is
-- contracted, one of the three uses of a job's time, observed (job records cover it), down, or held (the
-- part of an outage in which a job still ran). They are cut into hours, `n` since the epoch, and summed.
CREATE OR REPLACE VIEW capacity_daily (
    day Date COMMENT 'The UTC day, up to the present',
    pool String COMMENT 'The contracted GPUs, as in `contracts`',
    provider String COMMENT 'Their provider; blank if the contract names none',
    cluster String COMMENT 'Their cluster',
    gpu_model String COMMENT 'Their model',
    paid_gpu_hours Float64 COMMENT 'Contracted hours and on_demand_gpu_hours: the sum of the four that follow',
    allocated_gpu_hours Float64 COMMENT 'Held by a job',
    free_gpu_hours Float64 COMMENT 'In service, and held by no job that the records show',
    down_gpu_hours Float64 COMMENT 'On a node that was out of service and held no job',
    unobserved_gpu_hours Float64 COMMENT 'Outside the time that job records cover',
    on_demand_gpu_hours Float64 COMMENT 'Those of the allocated hours beyond the contract, hour by hour',
    productive_gpu_hours Float64 COMMENT 'Those of the allocated hours that were productive',
    unknown_gpu_hours Float64 COMMENT 'Those of the allocated hours with no evidence of their use',
    paid_cost Float64 COMMENT 'The cost of paid_gpu_hours; on-demand hours with no price are left out',
    free_cost Float64 COMMENT 'The part of it spent on free hours',
    down_cost Float64 COMMENT 'The part of it spent on down hours',
    unsized_down_node_hours Float64 COMMENT 'Downtime of nodes whose GPUs nobody has counted, which shows as free. Give gpus_per_node',
    allocated_by_hour Array(Float64) COMMENT 'allocated_gpu_hours in each of the 24 hours: the mean number of GPUs held'
) COMMENT 'One UTC day of one pool: paid = allocated + free + down + unobserved'
AS WITH
    amounts AS (
        SELECT
            pool, 'contracted' AS what, '' AS host, toFloat64(assumeNotNull(start)) AS from_s,
            least(ifNull(toFloat64(end), inf), toFloat64(now())) AS to_s,
            toFloat64(assumeNotNull(gpus)) AS weight, weight * price AS money
        FROM contracts WHERE gpus > 0
        UNION ALL
        SELECT
            assumeNotNull(j.pool), if(p.entry IN ('productive', 'unknown'), p.entry, 'lost'), '',
            toFloat64(assumeNotNull(p.start)) AS began, toFloat64(assumeNotNull(p.end)) AS ended,
            p.gpu_seconds / (ended - began), ifNull(p.cost, 0) * 3600 / (ended - began)
        FROM ledger_periods AS p GLOBAL JOIN (SELECT job_id, pool FROM jobs WHERE pool IS NOT NULL) AS j ON p.job_id = j.job_id
        WHERE p.end > p.start
        UNION ALL
-- An export holds the jobs that ended after some time, so it is whole only from its first end on.
        SELECT j.pool, 'observed', '', r.first_s, r.last_s, 1, 0
        FROM (
            SELECT
                stream, lowerUTF8(cluster) AS named,
                ifNull(toFloat64(coalesce(min(end), max(start))), 0) AS first_s,
                ifNull(toFloat64(max(coalesce(end, start, submit))), 0) AS last_s
            FROM allocations GROUP BY stream, named
            UNION ALL
            SELECT stream, lowerUTF8(cluster) AS named, toFloat64(min(time)), toFloat64(max(time))
            FROM job_events WHERE event IN ('submit', 'start', 'end', 'node_down', 'node_up') GROUP BY stream, named
        ) AS r
        GLOBAL JOIN (SELECT DISTINCT stream, path FROM streams) AS s ON r.stream = s.stream
        GLOBAL JOIN (
            SELECT DISTINCT assumeNotNull(pool) AS pool, arrayJoin(inputs) AS path, lowerUTF8(ifNull(cluster, '')) AS named
            FROM jobs WHERE jobs.pool IS NOT NULL
        ) AS j ON s.path = j.path
        WHERE r.named IN ('', j.named)
        UNION ALL
-- A draining node still runs its job, and those hours are allocated.
-- So an outage gives one row for itself, k = 1, and one for each attempt `held[k - 1]` that overlaps it.
        SELECT
            assumeNotNull(n.pool), if(k = 1, 'down', 'held'), o.host,
            if(k = 1, o.out_s, greatest(o.out_s, a.held[k - 1].1)), if(k = 1, o.back_s, least(o.back_s, a.held[k - 1].2)),
            toFloat64(ifNull(n.gpus, 0)), 0
        FROM (SELECT host, toFloat64(start) AS out_s, out_s + down_s AS back_s FROM node_outages) AS o
        GLOBAL JOIN (SELECT * FROM contract_nodes WHERE pool IS NOT NULL) AS n ON o.host = n.host
        GLOBAL LEFT JOIN (
            WITH arrayJoin(t.hosts) AS own
            SELECT
                SHORT_HOST(own) AS host,
                j.pool AS pool, groupArray((toFloat64(assumeNotNull(t.start)), toFloat64(assumeNotNull(t.end)))) AS held
            FROM attempts AS t GLOBAL JOIN (SELECT job_id, pool FROM jobs WHERE pool IS NOT NULL) AS j ON t.job_id = j.job_id
            WHERE t.end > t.start AND t.gpus > 0 GROUP BY host, pool
        ) AS a ON o.host = a.host AND n.pool = a.pool
        ARRAY JOIN arrayPushFront(arrayFilter(
            (i, one) -> one.1 < o.back_s AND one.2 > o.out_s, range(2, length(a.held) + 2), a.held
        ), 1) AS k
    ),
-- Only the rows of outages have a host, so that the overlapping ones of a node count once.
    by_host AS (
        WITH greatest(from_s, n * 3600.0) AS first_s, least(to_s, (n + 1) * 3600.0) AS last_s, (last_s - first_s) / 3600 AS hours
        SELECT
            pool, n, host,
            sumIf(hours * weight, what = 'contracted') AS contracted,
            sumIf(hours * money, what = 'contracted') AS contracted_cost,
            sumIf(hours * weight, what IN ('productive', 'unknown', 'lost')) AS allocated,
            sumIf(hours * money, what IN ('productive', 'unknown', 'lost')) AS allocated_cost,
            sumIf(hours * weight, what = 'productive') AS productive,
            sumIf(hours * weight, what = 'unknown') AS unknown,
            intervalLengthSumIf(first_s, last_s, what = 'observed') / 3600 AS observed_share,
            (intervalLengthSumIf(first_s, last_s, what = 'down') - intervalLengthSumIf(first_s, last_s, what = 'held')) / 3600 AS node_hours,
            maxIf(weight, what = 'down') AS node_gpus,
            maxIf(hours, what = 'contracted') AS contracted_share
        FROM amounts ARRAY JOIN range(toInt64(floor(from_s / 3600)), toInt64(ceil(greatest(to_s, from_s) / 3600))) AS n
        WHERE to_s > from_s
        GROUP BY pool, n, host
    ),
-- Contracted hours go first to jobs, then to downtime. The rest is unobserved in proportion, or else free.
    by_hour AS (
        SELECT
            pool, n, sum(contracted) AS owned, sum(contracted_cost) AS owned_cost, sum(allocated) AS used,
            sum(productive) AS useful, sum(unknown) AS unexplained,
            greatest(used - owned, 0) AS beyond,
            if(used > 0, beyond * sum(allocated_cost) / used, 0) AS beyond_cost,
            least(sum(node_hours * node_gpus), greatest(owned - used, 0)) AS down,
            greatest(owned - used - down, 0) AS rest,
            if(owned > 0, least(rest, owned * greatest(1 - sum(observed_share) / sum(contracted_share), 0)), 0) AS unseen,
            sumIf(node_hours, node_gpus = 0) AS unsized,
            if(owned > 0, owned_cost / owned, 0) AS price
        FROM by_host GROUP BY pool, n HAVING owned > 0 OR used > 0
    )
SELECT
    addDays(toDate('1970-01-01'), intDiv(h.n, 24)) AS day, h.pool AS pool,
    any(c.provider) AS provider, any(c.cluster) AS cluster, any(c.gpu_model) AS gpu_model,
    sum(h.owned + h.beyond) AS paid_gpu_hours, sum(h.used) AS allocated_gpu_hours,
    sum(h.rest - h.unseen) AS free_gpu_hours, sum(h.down) AS down_gpu_hours,
    sum(h.unseen) AS unobserved_gpu_hours, sum(h.beyond) AS on_demand_gpu_hours,
    sum(h.useful) AS productive_gpu_hours, sum(h.unexplained) AS unknown_gpu_hours,
    sum(h.owned_cost + h.beyond_cost) AS paid_cost, sum((h.rest - h.unseen) * h.price) AS free_cost,
    sum(h.down * h.price) AS down_cost, sum(h.unsized) AS unsized_down_node_hours,
    groupArrayInsertAt(0.0, 24)(h.used, toUInt32(h.n % 24)) AS allocated_by_hour
FROM by_hour AS h
GLOBAL JOIN (SELECT pool, min(provider) AS provider, min(cluster) AS cluster, min(gpu_model) AS gpu_model FROM contracts GROUP BY pool) AS c
    ON h.pool = c.pool
GROUP BY day, pool
