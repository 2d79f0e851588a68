-- An item of `terms` is a contract: (1 pool, 2 from_s, 3 to_s, 4 GPUs, 5 price, 6 sla, 7 provider).
-- `own`, which is named in the column `provider`, has those of the node's pool that overlap its downtime.
CREATE OR REPLACE VIEW downtime_monthly (
    month Date COMMENT 'The first day of the UTC month',
    host String COMMENT 'The node, as in `nodes`',
    rack Nullable(String) COMMENT 'Its rack, where known',
    cluster Nullable(String) COMMENT 'The cluster that its outages name',
    provider Nullable(String) COMMENT 'The provider of its contract',
    outages Int64 COMMENT 'Its rows in `node_outages` that touch this month',
    reasons Array(String) COMMENT 'Their reasons. Not all need be the fault of the provider',
    down_hours Float64 COMMENT 'Hours out of service, draining included, with overlapping outages counted once',
    down_gpu_hours Nullable(Float64) COMMENT 'The same times its GPUs',
    cost Nullable(Float64) COMMENT 'Those that a contract covers, each at the price of its time',
    availability Float64 COMMENT '1 less down_hours over the hours of the whole month',
    sla Nullable(Float64) COMMENT 'The availability that those contracts promise; the lowest, if they differ',
    is_below_sla Nullable(Bool) COMMENT 'Whether the hours down under those contracts take availability below it'
) COMMENT 'One month of one node that was out of service in it'
AS WITH
    (SELECT groupArray((pool, ifNull(toFloat64(start), 0), ifNull(toFloat64(end), inf), ifNull(gpus, 0), price, sla, provider)) FROM contracts WHERE gpus > 0) AS terms,
    by_month AS (
        WITH
            toFloat64(start) AS from_s,
            from_s + down_s AS to_s,
            toStartOfMonth(start, 'UTC') AS first_month,
            toFloat64(toDateTime(month, 'UTC')) AS month_from_s,
            toFloat64(toDateTime(addMonths(month, 1), 'UTC')) AS month_to_s
        SELECT
            host, addMonths(first_month, arrayJoin(range(dateDiff('month', first_month, toDate(toDateTime(to_s, 'UTC'))) + 1))) AS month,
            max(cluster) AS named, countIf(to_s > month_from_s) AS how_many,
            arraySort(groupUniqArrayIf(reason, to_s > month_from_s)) AS why,
            groupArray((greatest(from_s, month_from_s), least(to_s, month_to_s))) AS stretches,
            intervalLengthSum(greatest(from_s, month_from_s), least(to_s, month_to_s)) AS seconds,
            month_to_s - month_from_s AS month_s, 1 - seconds / month_s AS up_share
        FROM node_outages GROUP BY host, month HAVING seconds > 0
    ),
-- The downtime, cut wherever an outage or a contract begins or ends: each piece's seconds and contracts.
    arraySort(arrayDistinct(arrayConcat(m.stretches.1, m.stretches.2, own.2, own.3))) AS edges,
    arrayFilter(c -> c.1 > 0 AND notEmpty(c.2), arrayMap(
        (a, b) -> (if(arrayExists(s -> s.1 <= a AND s.2 >= b, m.stretches), b - a, 0), arrayFilter(t -> t.2 <= a AND t.3 >= b, own)),
        arrayPopBack(edges), arrayPopFront(edges)
    )) AS covered
SELECT
    m.month AS month, m.host AS host, n.rack AS rack, m.named AS cluster,
    nullIf((arrayFilter(t -> t.1 = ifNull(n.pool, '') AND arrayExists(s -> s.1 < t.3 AND s.2 > t.2, m.stretches), terms) AS own)[1].7, '') AS provider,
    toInt64(m.how_many) AS outages, m.why AS reasons, m.seconds / 3600 AS down_hours,
    down_hours * n.gpus AS down_gpu_hours,
    if(empty(own), NULL, n.gpus * arraySum(c -> c.1 / 3600 * arraySum(t -> t.4 * t.5, c.2) / arraySum(t -> t.4, c.2), covered)) AS cost,
    m.up_share AS availability, arrayReduce('min', arrayMap(t -> t.6, own)) AS sla,
    toBool(1 - arraySum(c -> c.1, covered) / m.month_s < sla) AS is_below_sla
FROM by_month AS m GLOBAL LEFT JOIN contract_nodes AS n ON m.host = n.host
