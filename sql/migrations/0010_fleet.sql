-- A blank provider, cluster or GPU model stands for any. A row with no `gpus` is only a price.
CREATE TABLE IF NOT EXISTS contract_rows (
    stream UInt64,
    line Int64,
    contract String,
    provider String,
    cluster String,
    gpu_model String,
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    price Float64,
    currency Nullable(String),
    gpus Nullable(Int64),
    gpus_per_node Nullable(Int64),
    sla Nullable(Float64),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree
ORDER BY (stream, line)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE OR REPLACE VIEW contracts (
    pool String COMMENT 'The GPUs that the row speaks of: its provider, cluster and GPU model in lower case',
    contract String COMMENT 'Its name; blank if it has none',
    provider String COMMENT 'Who supplies the GPUs; blank for any',
    cluster String COMMENT 'The cluster; blank for any',
    gpu_model String COMMENT 'The GPU; blank for any',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'From when it holds; null for always',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'Until when, exclusive; null for no end',
    price Float64 COMMENT 'The price of a GPU-hour',
    currency Nullable(String) COMMENT 'Its currency, where the table gives one',
    gpus Nullable(Int64) COMMENT 'GPUs paid for whether used or not; null for a row that is only a price',
    gpus_per_node Nullable(Int64) COMMENT 'GPUs in one node, for a node that no other input describes',
    sla Nullable(Float64) COMMENT 'The share of a month that each node is promised to be up, 0 to 1'
) COMMENT 'One price or contract, from the latest import of each table. Equal rows count once'
AS SELECT DISTINCT
    coalesce(nullIf(lowerUTF8(arrayStringConcat(arrayFilter(part -> part != '', [provider, cluster, gpu_model]), ' / ')), ''), 'all GPUs') AS pool,
    contract, provider, cluster, gpu_model, start, end, price, currency, gpus, gpus_per_node, sla
FROM contract_rows
WHERE stream IN (SELECT argMax(stream, imported) FROM streams WHERE format = 'contract_table' GROUP BY path);

CREATE OR REPLACE VIEW ledger_days (
    day Nullable(Date) COMMENT 'The UTC day; null for attempts with no dates, so that the sums are those of `ledger`',
    job_id String COMMENT 'The job, as in `jobs`',
    attempt Int64 COMMENT 'The attempt, counted from 1',
    entry LowCardinality(String) COMMENT 'The entry, as in `ledger`',
    charged_to LowCardinality(Nullable(String)) COMMENT 'provider, platform, user or unknown; null for productive time',
    gpu_seconds Float64 COMMENT 'GPU-seconds of the period on this day',
    cost Nullable(Float64) COMMENT 'The same at the price of a GPU-hour'
) COMMENT 'The part of a row of `ledger_periods` that lies in one day'
AS WITH
    86400000000 AS day_us,
    ifNull(toUnixTimestamp64Micro(p.start), 0) AS start_us,
    if(p.start IS NULL, 1, greatest(ifNull(toUnixTimestamp64Micro(p.end), 0), start_us + 1)) AS end_us,
    arrayJoin(range(intDiv(start_us, day_us), intDiv(end_us - 1, day_us) + 1)) AS n,
    (least(end_us, (n + 1) * day_us) - greatest(start_us, n * day_us)) / (end_us - start_us) AS share
SELECT
    if(p.start IS NULL, NULL, toDate('1970-01-01') + n) AS day, job_id, attempt, entry, charged_to,
    p.gpu_seconds * share AS gpu_seconds, p.cost * share AS cost
FROM result_ledger_periods AS p
WHERE cityHash64(job_id, run) IN (SELECT cityHash64(job_id, run) FROM result_pointers FINAL);

CREATE OR REPLACE VIEW fleet_daily (
    day Nullable(Date) COMMENT 'The UTC day; null for attempts with no dates, so that the totals are those of `ledger`',
    cluster Nullable(String) COMMENT 'The cluster, as in `jobs`',
    provider Nullable(String) COMMENT 'Who supplies the GPUs',
    team Nullable(String) COMMENT 'The team, or the Slurm account',
    user Nullable(String) COMMENT 'Who ran the jobs',
    gpu_model Nullable(String) COMMENT 'The GPU, as in the gpu_type of `jobs`',
    jobs Int64 COMMENT 'Jobs that held GPUs on this day; a sum over days counts a job once for each',
    attempts_started Int64 COMMENT 'Attempts that began on this day',
    interruptions Int64 COMMENT 'Attempts that came to an unplanned end on this day',
    gpu_hours Float64 COMMENT 'Allocated GPU-hours, the sum of the twelve entries that follow',
    productive_gpu_hours Float64 COMMENT 'On steps whose progress was kept',
    startup_gpu_hours Float64 COMMENT 'From allocation to the first step, and warming up',
    restore_gpu_hours Float64 COMMENT 'Blocked on loading a checkpoint',
    checkpoint_gpu_hours Float64 COMMENT 'Blocked on saving a checkpoint',
    eval_gpu_hours Float64 COMMENT 'Blocked on evaluation',
    data_wait_gpu_hours Float64 COMMENT 'Blocked on input',
    straggler_gpu_hours Float64 COMMENT 'Waiting on a slow rank or link',
    stall_gpu_hours Float64 COMMENT 'Making no progress',
    lost_work_gpu_hours Float64 COMMENT 'On steps whose progress was thrown away',
    teardown_gpu_hours Float64 COMMENT 'After the last step of an attempt that ended in good order',
    idle_gpu_hours Float64 COMMENT 'Held, and shown by telemetry to be unused',
    unknown_gpu_hours Float64 COMMENT 'With no evidence',
    lost_gpu_hours Float64 COMMENT 'Neither productive nor unknown, the sum of the four that follow',
    provider_loss_gpu_hours Float64 COMMENT 'Lost, and charged to the provider',
    platform_loss_gpu_hours Float64 COMMENT 'Lost, and charged to the platform',
    user_loss_gpu_hours Float64 COMMENT 'Lost, and charged to the user',
    uncharged_loss_gpu_hours Float64 COMMENT 'Lost, with no evidence of whose fault it was',
    cost Nullable(Float64) COMMENT 'The cost of priced_gpu_hours; null when none has a price',
    lost_cost Nullable(Float64) COMMENT 'The part of it spent on lost hours',
    unknown_cost Nullable(Float64) COMMENT 'The part of it spent on hours with no evidence',
    priced_gpu_hours Float64 COMMENT 'Those of gpu_hours that have a price',
    priced_productive_gpu_hours Float64 COMMENT 'Those of productive_gpu_hours that have a price',
    mfu_gpu_hours Float64 COMMENT 'Productive hours of jobs whose MFU comes from steps: the weight of mfu',
    energy_kwh Nullable(Float64) COMMENT 'Drawn by the GPUs in metered_gpu_hours, with each job at its mean power',
    metered_gpu_hours Float64 COMMENT 'Those of gpu_hours whose power is known',
    goodput Nullable(Float64) COMMENT 'productive over allocated less unknown, for this row. Over several rows, divide the sums',
    coverage Nullable(Float64) COMMENT '1 less unknown over allocated, for this row',
    mfu Nullable(Float64) COMMENT 'The MFU of the jobs, weighted by mfu_gpu_hours. Over several rows, weight it by them again',
    cost_per_useful_gpu_hour Nullable(Float64) COMMENT 'cost less unknown_cost, over priced_productive_gpu_hours, for this row'
) COMMENT 'One UTC day of one user on one kind of GPU'
AS SELECT
    d.day AS day, j.cluster AS cluster, j.provider AS provider, j.team AS team, j.user AS user,
    j.gpu_model AS gpu_model,
    toInt64(count()) AS jobs,
    toInt64(sum(d.started)) AS attempts_started,
    toInt64(sum(d.interrupted)) AS interruptions,
    sum(d.hours) AS gpu_hours,
    sum(d.productive) AS productive_gpu_hours,
    sum(d.startup) AS startup_gpu_hours,
    sum(d.`restore`) AS restore_gpu_hours,
    sum(d.checkpoint) AS checkpoint_gpu_hours,
    sum(d.eval) AS eval_gpu_hours,
    sum(d.data_wait) AS data_wait_gpu_hours,
    sum(d.straggler) AS straggler_gpu_hours,
    sum(d.stall) AS stall_gpu_hours,
    sum(d.lost_work) AS lost_work_gpu_hours,
    sum(d.teardown) AS teardown_gpu_hours,
    sum(d.idle) AS idle_gpu_hours,
    sum(d.unknown) AS unknown_gpu_hours,
    sum(d.lost) AS lost_gpu_hours,
    sum(d.by_provider) AS provider_loss_gpu_hours,
    sum(d.by_platform) AS platform_loss_gpu_hours,
    sum(d.by_user) AS user_loss_gpu_hours,
    sum(d.by_unknown) AS uncharged_loss_gpu_hours,
    sum(d.money) AS cost,
    sum(d.lost_money) AS lost_cost,
    sum(d.unknown_money) AS unknown_cost,
    sum(d.priced) AS priced_gpu_hours,
    sum(d.priced_productive) AS priced_productive_gpu_hours,
    sumIf(d.productive, j.step_mfu IS NOT NULL) AS mfu_gpu_hours,
    sum(d.hours * j.mean_kw) AS energy_kwh,
    sumIf(d.hours, j.mean_kw IS NOT NULL) AS metered_gpu_hours,
    productive_gpu_hours / nullIf(productive_gpu_hours + lost_gpu_hours, 0) AS goodput,
    1 - unknown_gpu_hours / nullIf(gpu_hours, 0) AS coverage,
    sum(d.productive * j.step_mfu) / nullIf(mfu_gpu_hours, 0) AS mfu,
    (cost - unknown_cost) / nullIf(priced_productive_gpu_hours, 0) AS cost_per_useful_gpu_hour
-- Each job's days are summed first, under integer keys, since periods are many and labels are wide.
FROM (
    SELECT
        job, if(n < 0, NULL, toDate('1970-01-01') + n) AS day,
        sum(is_start) AS started, sum(is_end) AS interrupted, sum(h) AS hours,
        sumIf(h, entry = 'productive') AS productive, sumIf(h, entry = 'startup') AS startup,
        sumIf(h, entry = 'restore') AS `restore`, sumIf(h, entry = 'checkpoint') AS checkpoint,
        sumIf(h, entry = 'eval') AS eval, sumIf(h, entry = 'data_wait') AS data_wait,
        sumIf(h, entry = 'straggler') AS straggler, sumIf(h, entry = 'stall') AS stall,
        sumIf(h, entry = 'lost_work') AS lost_work, sumIf(h, entry = 'teardown') AS teardown,
        sumIf(h, entry = 'idle') AS idle, sumIf(h, entry = 'unknown') AS unknown,
        sumIf(h, is_lost) AS lost,
        sumIf(h, is_lost AND party = 'provider') AS by_provider, sumIf(h, is_lost AND party = 'platform') AS by_platform,
        sumIf(h, is_lost AND party = 'user') AS by_user, sumIf(h, is_lost AND party = 'unknown') AS by_unknown,
        sum(m) AS money, sum(m * is_lost) AS lost_money, sum(m * (entry = 'unknown')) AS unknown_money,
        sumIf(h, m IS NOT NULL) AS priced, sumIf(h, m IS NOT NULL AND entry = 'productive') AS priced_productive
    FROM (
        SELECT
            cityHash64(job_id) AS job, ifNull(toInt64(day), -1) AS n, entry, ifNull(charged_to, 'unknown') AS party,
            entry NOT IN ('productive', 'unknown') AS is_lost, gpu_seconds / 3600 AS h, cost AS m, 0 AS is_start, 0 AS is_end
        FROM ledger_days
        UNION ALL
-- An end on the stroke of midnight belongs to the day before.
        SELECT
            cityHash64(job_id),
            ifNull(toInt64(toDate(if(is_start, start, greatest(start, end - INTERVAL 1 MICROSECOND)), 'UTC')), -1),
            toLowCardinality('unknown'), toLowCardinality('unknown'), 0, 0, NULL, is_start, NOT is_start
        FROM attempts ARRAY JOIN if(is_interruption, [1, 0], [1]) AS is_start
        WHERE gpus > 0
    )
    GROUP BY job, n
) AS d
GLOBAL LEFT JOIN (
    SELECT
        cityHash64(job_id) AS job, cluster, provider, team, user, gpu_type AS gpu_model,
        if(mfu_source = 'steps', mfu, NULL) AS step_mfu, energy_kwh / nullIf(gpu_hours, 0) AS mean_kw
    FROM jobs
) AS j ON d.job = j.job
GROUP BY day, cluster, provider, team, user, gpu_model;

-- A node is in the pool of the latest GPU job on it, or else in the only pool that agrees with its cluster,
-- provider and chip (h100, mi300x). One that states no GPUs, or ran only jobs with none, is in no pool.
CREATE OR REPLACE VIEW contract_nodes (
    host String COMMENT 'The node, as in `nodes`',
    pool Nullable(String) COMMENT 'Its pool, as in `contracts`; null when no contract holds it, or several could',
    gpus Nullable(Int64) COMMENT 'Its GPUs, from the scheduler, an inventory or telemetry, or else from the contract',
    rack Nullable(String) COMMENT 'Its latest known rack'
) COMMENT 'One node that has had an outage, and the contract that pays for it'
AS WITH '[a-z]*[0-9]+[a-z]*' AS chip_pattern, (
    SELECT groupArray((pool, in_cluster, node_gpus, supplier, chip)) FROM (
        SELECT
            pool, any(lowerUTF8(cluster)) AS in_cluster, max(gpus_per_node) AS node_gpus,
            any(lowerUTF8(provider)) AS supplier, any(extract(lower(gpu_model), chip_pattern)) AS chip
        FROM contracts WHERE gpus > 0 GROUP BY pool
    )
) AS pools
SELECT
    name AS host,
    coalesce(if(
        in_cluster = '' OR arrayFirst(p -> p.1 = ifNull(held_in, ''), pools).2 IN ('', in_cluster), held_in, NULL
    ), if(length(arrayFilter(
        p -> may_have_gpus AND (p.2 IN ('', in_cluster) OR in_cluster = '')
            AND (p.4 IN ('', supplier) OR supplier = '') AND (p.5 IN ('', chip) OR chip = ''),
        pools
    ) AS open) = 1, open[1].1, NULL)) AS pool,
    coalesce(stated_gpus, arrayFirst(p -> p.1 = ifNull(pool, ''), pools).3, nullIf(toInt64(seen_gpus), 0)) AS gpus,
    in_rack AS rack
FROM (
    SELECT
        if(match(own, '^[0-9]+\\.'), own, lower(splitByChar('.', own)[1])) AS name,
        lowerUTF8(coalesce(maxIf(its_cluster, is_outage), max(its_cluster), '')) AS in_cluster,
        argMax(its_pool, since) AS held_in,
        ifNull(lowerUTF8(argMax(its_provider, since)), '') AS supplier,
        extract(lower(ifNull(argMax(its_model, since), '')), chip_pattern) AS chip,
        argMax(its_gpus, since) AS stated_gpus, uniqExact(device) AS seen_gpus, argMax(its_rack, since) AS in_rack,
        seen_gpus > 0 OR coalesce(stated_gpus, max(job_gpus), 1) > 0 AS may_have_gpus
    FROM (
        SELECT
            1 AS is_outage, host AS own, 0 AS since, cluster AS its_cluster, NULL AS its_pool,
            NULL AS its_gpus, NULL AS device, NULL AS its_rack, provider AS its_provider, NULL AS its_model,
            NULL AS job_gpus
        FROM node_outages
        UNION ALL
        SELECT
            0, arrayJoin(a.hosts), ifNull(toUnixTimestamp64Second(a.start), 0), j.cluster,
            if(a.gpus > 0, j.pool, NULL), NULL, NULL, NULL, j.provider, j.gpu_type, a.gpus
        FROM attempts AS a GLOBAL JOIN (SELECT job_id, pool, cluster, provider, gpu_type FROM jobs) AS j ON a.job_id = j.job_id
        UNION ALL
        SELECT
            0, host, ifNull(toUnixTimestamp64Second(start), 0), cluster, NULL, gpus,
            if(kind = 'gpu', name, NULL), rack, NULL, gpu_model, NULL
        FROM places WHERE kind IN ('slurm_node', 'kubernetes_node', 'machine', 'gpu')
    )
    GROUP BY name HAVING max(is_outage)
);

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
        SELECT
            assumeNotNull(n.pool), if(k = 1, 'down', 'held'), o.host,
            if(k = 1, o.out_s, greatest(o.out_s, a.held[k - 1].1)), if(k = 1, o.back_s, least(o.back_s, a.held[k - 1].2)),
            toFloat64(ifNull(n.gpus, 0)), 0
        FROM (SELECT host, toFloat64(start) AS out_s, out_s + down_s AS back_s FROM node_outages) AS o
        GLOBAL JOIN (SELECT * FROM contract_nodes WHERE pool IS NOT NULL) AS n ON o.host = n.host
        GLOBAL LEFT JOIN (
            SELECT
                if(match(arrayJoin(t.hosts) AS own, '^[0-9]+\\.'), own, lower(splitByChar('.', own)[1])) AS host,
                j.pool AS pool, groupArray((toFloat64(assumeNotNull(t.start)), toFloat64(assumeNotNull(t.end)))) AS held
            FROM attempts AS t GLOBAL JOIN (SELECT job_id, pool FROM jobs WHERE pool IS NOT NULL) AS j ON t.job_id = j.job_id
            WHERE t.end > t.start AND t.gpus > 0 GROUP BY host, pool
        ) AS a ON o.host = a.host AND n.pool = a.pool
        ARRAY JOIN arrayPushFront(arrayFilter(
            (i, one) -> one.1 < o.back_s AND one.2 > o.out_s, range(2, length(a.held) + 2), a.held
        ), 1) AS k
    ),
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
GROUP BY day, pool;

-- That view takes seconds once there are many jobs, so the service then keeps copies for the pages.
CREATE TABLE IF NOT EXISTS capacity_snapshots (
    taken DateTime64(6, 'UTC'),
    day Date,
    pool String,
    paid_gpu_hours Float64,
    allocated_gpu_hours Float64,
    free_gpu_hours Float64,
    down_gpu_hours Float64,
    unobserved_gpu_hours Float64,
    on_demand_gpu_hours Float64,
    paid_cost Float64,
    free_cost Float64,
    allocated_by_hour Array(Float64)
) ENGINE = MergeTree
ORDER BY (taken, day)
TTL toDateTime(taken) + INTERVAL 2 HOUR;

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
FROM by_month AS m GLOBAL LEFT JOIN contract_nodes AS n ON m.host = n.host;

CREATE OR REPLACE VIEW queue_waits (
    month Date COMMENT 'The first day of the UTC month in which the attempts started',
    cluster Nullable(String) COMMENT 'The cluster, as in `jobs`',
    up_to_gpus Int64 COMMENT 'Their size, rounded up to a power of two',
    is_restart Bool COMMENT 'False for the first attempt of a job',
    attempts Int64 COMMENT 'Attempts whose wait is known',
    wait_s Float64 COMMENT 'The sum of their waits; over several rows, divide it by the sum of attempts',
    median_wait_s Float64 COMMENT 'The median wait, for this row',
    p95_wait_s Float64 COMMENT 'The 95th percentile, for this row',
    waiting_gpu_hours Float64 COMMENT 'Each wait times the GPUs asked for'
) COMMENT 'How long jobs of one size waited for their GPUs in one month'
AS SELECT
    toStartOfMonth(assumeNotNull(a.start), 'UTC') AS month, j.cluster AS cluster,
    toInt64(exp2(ceil(log2(assumeNotNull(a.gpus))))) AS up_to_gpus, toBool(a.attempt > 1) AS is_restart,
    toInt64(count()) AS attempts, sum(assumeNotNull(a.queue_s) AS waited_s) AS wait_s,
    quantileExactInclusive(0.5)(waited_s) AS median_wait_s, quantileExactInclusive(0.95)(waited_s) AS p95_wait_s,
    sum(waited_s * assumeNotNull(a.gpus)) / 3600 AS waiting_gpu_hours
FROM attempts AS a GLOBAL LEFT JOIN (SELECT job_id, cluster FROM jobs) AS j ON a.job_id = j.job_id
WHERE a.gpus > 0 AND a.queue_s IS NOT NULL AND a.start IS NOT NULL
GROUP BY month, cluster, up_to_gpus, is_restart;
