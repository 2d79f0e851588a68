CREATE OR REPLACE VIEW gpus (
    gpu String COMMENT 'The UUID, or else the host with the PCI address or index',
    uuid Nullable(String) COMMENT 'The UUID',
    host Nullable(String) COMMENT 'The host, as the telemetry names it',
    `index` Nullable(Int64) COMMENT 'The index on that host',
    model Nullable(String) COMMENT 'The name that the driver gives',
    samples Int64 COMMENT 'Distinct times sampled',
    util Nullable(Float64) COMMENT 'Mean share of time with a kernel running, 0 to 1',
    tensor_active Nullable(Float64) COMMENT 'Mean share of cycles with tensor cores busy, 0 to 1',
    power_w Nullable(Float64) COMMENT 'Mean board power in watts',
    sm_clock_mhz Nullable(Float64) COMMENT 'Mean SM clock in MHz',
    xids Array(Int64) COMMENT 'Distinct Xid codes in kernel logs and gauges, however old',
    notes Array(String) COMMENT 'What to know before trusting these figures'
) COMMENT 'One physical GPU, with the means of its samples'
AS SELECT
    p.gpu AS gpu, max(p.uuid) AS uuid, max(p.host) AS host, max(p.`index`) AS `index`,
    max(p.model) AS model, sum(p.samples) AS samples, max(p.util) AS util,
    max(p.tensor_active) AS tensor_active, max(p.power_w) AS power_w,
    max(p.sm_clock_mhz) AS sm_clock_mhz,
    arraySort(arrayFilter(code -> code > 0, groupUniqArrayArray(p.xids))) AS xids,
    arrayFilter(note -> note != '', [
        if(xids = [45], 'Xid 45 follows another error, which may have been missed: see the kernel log.', ''),
        if(max(p.is_shared), 'Several pods or jobs shared this GPU; its readings are counted once.', '')
    ]) AS notes
FROM (
    SELECT
        gpu, uuid, host, `index`, model, toInt64(0) AS samples, NULL AS util, NULL AS tensor_active,
        NULL AS power_w, NULL AS sm_clock_mhz, emptyArrayInt64() AS xids, false AS is_shared
    FROM gpu_devices
    WHERE stream IN (SELECT stream FROM streams)
    UNION ALL
    SELECT
        gpu, NULL, NULL, NULL, NULL, toInt64(count()), avg(util), avg(tensor_active), avg(power_w),
        avg(sm_clock_mhz), arrayConcat(groupUniqArray(xid), groupUniqArray(recent_xid)), max(is_shared)
    FROM gpu_metrics
    GROUP BY gpu
    UNION ALL
    SELECT gpu, uuid, host, NULL, NULL, toInt64(0), NULL, NULL, NULL, NULL, [code], false
    FROM kernel_xids WHERE kind != 'sxid'
) AS p
GROUP BY p.gpu
