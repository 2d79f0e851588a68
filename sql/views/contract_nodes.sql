-- A node is in the pool of the latest GPU job on it, or else in the only pool that agrees with its cluster,
-- provider and chip (h100, mi300x). One that states no GPUs, or ran only jobs with none, is in no pool.
-- An item of `pools` is (1 pool, 2 cluster, 3 GPUs in a node, 4 provider, 5 chip).
CREATE OR REPLACE VIEW contract_nodes (
    host String COMMENT 'The node, as in `nodes`',
    pool Nullable(String) COMMENT 'Its pool, as in `contracts`; null when no contract holds it, or several could',
    gpus Nullable(Int64) COMMENT 'Its GPUs, from the scheduler, an inventory or telemetry, or else from the contract',
    rack Nullable(String) COMMENT 'Its latest known rack'
) COMMENT 'Internal. One node that has had an outage, and the contract that pays for it'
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
        SHORT_HOST(own) AS name,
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
)
