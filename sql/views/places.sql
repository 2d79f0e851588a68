CREATE OR REPLACE VIEW places (
    kind String COMMENT 'What is named: slurm_node, kubernetes_node, pod, hostname, node (in events), machine (in an inventory), gpu or process',
    name String COMMENT 'Its own name; a pod has its namespace, and a process its pid',
    host String COMMENT 'What it is on, in lower case and without its domain, as in `nodes`',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'From when this holds; null when its source has no date',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'Until when, or when telemetry last showed it; null when no end is known',
    cluster Nullable(String) COMMENT 'The cluster that its source names',
    rack Nullable(String) COMMENT 'The rack, where its source gives one',
    switch Nullable(String) COMMENT 'The leaf switch',
    nvlink_domain Nullable(String) COMMENT 'The NVLink domain: a Slurm block, or a GPU clique',
    gpus Nullable(Int64) COMMENT 'The GPUs that a node has, or that a pod holds',
    gpu_model Nullable(String) COMMENT 'Their model, as its source names it',
    gpu Nullable(String) COMMENT 'The GPU that telemetry shows a pod or a process to use',
    gpu_index Nullable(Int64) COMMENT 'The index of a GPU on its host'
) COMMENT 'Who is where: one stay of a node, pod, GPU or process on a host'
AS SELECT
    toString(what) AS kind,
    multiIf(what = 'process', concat(own, ' pid ', toString(pid)), pod != '', pod, own) AS name,
    SHORT_HOST(under) AS host,
    min(first) AS start, max(last) AS end, nullIf(max(in_cluster), '') AS cluster,
    in_rack AS rack, on_switch AS switch, in_domain AS nvlink_domain, max(how_many) AS gpus,
    max(model) AS gpu_model, nullIf(used, '') AS gpu, at_index AS gpu_index
FROM (
    SELECT
        kind AS what, name AS own, if(host = '', name, host) AS under, stay, start AS first,
        end AS last, toString(cluster) AS in_cluster, pod, rack AS in_rack, switch AS on_switch,
        nvlink_domain AS in_domain, gpus AS how_many, gpu_model AS model, if(kind = 'kubernetes_node', '', gpu) AS used,
        gpu_index AS at_index, pid
    FROM place_facts FINAL WHERE stream IN (SELECT stream FROM streams)
    UNION ALL
    SELECT 'gpu', d.gpu, assumeNotNull(d.host), 0, s.start, s.end, '', '', NULL, NULL, NULL, NULL, d.model, '', d.`index`, 0
    FROM (SELECT * FROM gpu_devices FINAL WHERE host != '' AND stream IN (SELECT stream FROM streams)) AS d
    GLOBAL LEFT JOIN (SELECT stream, gpu, start, end FROM spans WHERE source = 'gpu_samples') AS s
        ON d.stream = s.stream AND d.gpu = s.gpu
)
GROUP BY kind, name, host, stay, rack, switch, nvlink_domain, gpu, gpu_index
