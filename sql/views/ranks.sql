CREATE OR REPLACE VIEW ranks (
    job_id String COMMENT 'The job, as in `jobs`',
    launch Int64 COMMENT 'Which set of traced processes, as in `rank_work`',
    rank Nullable(Int64) COMMENT 'The global rank, where known',
    host Nullable(String) COMMENT 'The physical machine, or else the host name that the process saw',
    gpu Nullable(String) COMMENT 'Its GPU, as in `gpus`, where known',
    pod Nullable(String) COMMENT 'Its pod, where the map has one',
    slurm_node Nullable(String) COMMENT 'Its Slurm node',
    rack Nullable(String) COMMENT 'The rack of its host',
    switch Nullable(String) COMMENT 'The leaf switch of its host',
    nvlink_domain Nullable(String) COMMENT 'The NVLink domain of its host',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'Its first traced step; null in a trace with no dates',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'Its last'
) COMMENT 'Where each traced rank of a launch ran'
AS SELECT
    job_id, launch, rank, host, gpu, pod, slurm_node, rack, switch, nvlink_domain,
    min(w.start) AS start, max(w.end) AS end
FROM rank_work AS w
GROUP BY job_id, launch, position, rank, host, gpu, pod, slurm_node, rack, switch, nvlink_domain
