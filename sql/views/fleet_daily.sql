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
GROUP BY day, cluster, provider, team, user, gpu_model
