-- A line's GPU is the UUID that the driver last printed for its address, or else the one that
-- telemetry puts there.
CREATE OR REPLACE VIEW kernel_xids (
    gpu String COMMENT 'The GPU, as in `gpus`',
    uuid Nullable(String) COMMENT 'Its UUID, if the kernel log gives it',
    host Nullable(String) COMMENT 'The host, if the kernel log gives it',
    pci String COMMENT 'The PCI address, without its function',
    time Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was logged; null when the line has no year',
    prefix String COMMENT 'What stood before the message, such as a date with no year',
    kind String COMMENT 'xid, sxid for an NVSwitch, off_bus for a GPU lost with no Xid, or pcie for a bus error',
    code Int64 COMMENT 'The Xid or SXid; 0 for the other kinds',
    pid Nullable(Int64) COMMENT 'The process that the driver names',
    process Nullable(String) COMMENT 'The name of that process',
    message String COMMENT 'What follows the code',
    node String COMMENT 'The host as in `nodes`, or else the file',
    yearless Nullable(DateTime64(6, 'UTC')) COMMENT 'The local date of a line with no year, as if it were UTC in 2024',
    uptime_s Nullable(Float64) COMMENT 'Seconds since the boot, if the line gives them',
    stream UInt64 COMMENT 'Tells one file or live feed from another'
) COMMENT 'Internal. One line of a kernel log about a fault of a GPU or NVSwitch. One fault can print hundreds'
AS WITH
    lines AS (
        SELECT *, (ifNull(toUnixTimestamp64Micro(time), 0), ifNull(line, 0)) AS at
        FROM gpu_xids FINAL
        WHERE stream IN (SELECT stream FROM streams)
    ),
    arrayLast(naming -> naming.1 <= x.at, n.namings).2 AS earlier_uuid,
    nullIf(if(earlier_uuid != '', earlier_uuid, n.namings[1].2), '') AS named_uuid
SELECT
    multiIf(
        d.gpu != '' AND (named_uuid IS NULL OR d.has_no_uuid), d.gpu,
        ifNull(named_uuid, concat(x.node, '/', x.pci))
    ) AS gpu,
    named_uuid AS uuid, x.host AS host, x.pci AS pci, x.time AS time, x.prefix AS prefix,
    x.kind AS kind, x.code AS code, x.pid AS pid, x.process AS process, x.message AS message,
    x.node AS node, x.yearless AS yearless, x.uptime_s AS uptime_s, x.stream AS stream
FROM lines AS x
LEFT JOIN (
    SELECT node, pci, arraySort(groupArray((at, message))) AS namings
    FROM lines WHERE kind = 'uuid' GROUP BY node, pci
) AS n ON x.node = n.node AND x.pci = n.pci
LEFT JOIN (
    SELECT
        SHORT_HOST(ifNull(host, '')) AS node,
        extract(lower(ifNull(pci, '')), '([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})(?:[.][0-9])?$') AS address,
        max(g.gpu) AS gpu,
        max(uuid) IS NULL AS has_no_uuid
    FROM gpu_devices AS g
    WHERE stream IN (SELECT stream FROM streams) AND host IS NOT NULL
    GROUP BY node, address
    HAVING uniqExact(g.gpu) = 1
) AS d ON x.node = d.node AND x.pci = d.address
WHERE x.kind != 'uuid'
