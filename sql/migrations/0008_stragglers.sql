-- A trace that times compute as well as communication. Its steps have no date, and its ranks mean
-- nothing outside it, so the file leads the key.
CREATE TABLE IF NOT EXISTS pipeline_ops (
    stream UInt64,
    step Int64,
    rank Int64,
    op LowCardinality(String),
    seq Int64,
    stage Int64,
    replica Int64,
    chunk Nullable(Int64),
    start_us Int64 CODEC(Delta, ZSTD),
    duration_us Int64 CODEC(ZSTD),
    world_size Nullable(Int64),
    received DateTime('UTC') DEFAULT now()
) ENGINE = ReplacingMergeTree
ORDER BY (stream, step, rank, op, seq)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_rank_work (
    run UInt64,
    job_id String,
    launch Int64,
    position Int64,
    rank Nullable(Int64),
    host Nullable(String),
    gpu Nullable(String),
    pod Nullable(String),
    slurm_node Nullable(String),
    rack Nullable(String),
    switch Nullable(String),
    nvlink_domain Nullable(String),
    stage Nullable(Int64),
    replica Nullable(Int64),
    tensor_group Nullable(Int64),
    context_group Nullable(Int64),
    expert_group Nullable(Int64),
    data_group Nullable(Int64),
    bucket Int64,
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    work_ratio Nullable(Float64),
    wait_share Nullable(Float64),
    is_blamed Bool
) ENGINE = MergeTree
ORDER BY (job_id, run, launch, position, bucket)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE OR REPLACE VIEW rank_work (
    job_id String COMMENT 'The job, as in `jobs`',
    launch Int64 COMMENT 'Which set of traced processes, from 1; a restart begins another',
    position Int64 COMMENT 'The row of a heat map: from 0, by rank, or else by host and process',
    rank Nullable(Int64) COMMENT 'The global rank, where known',
    host Nullable(String) COMMENT 'Its host, where known',
    gpu Nullable(String) COMMENT 'Its GPU, as in `gpus`, where known',
    pod Nullable(String) COMMENT 'Its pod, where the map has one',
    slurm_node Nullable(String) COMMENT 'Its Slurm node',
    rack Nullable(String) COMMENT 'The rack of its host',
    switch Nullable(String) COMMENT 'The leaf switch of its host',
    nvlink_domain Nullable(String) COMMENT 'The NVLink domain of its host',
    stage Nullable(Int64) COMMENT 'Its pipeline stage, from 0',
    replica Nullable(Int64) COMMENT 'Its copy of the model, from 0',
    tensor_group Nullable(Int64) COMMENT 'Its tensor-parallel group, from 0',
    context_group Nullable(Int64) COMMENT 'Its context-parallel group, from 0',
    expert_group Nullable(Int64) COMMENT 'Its expert-parallel group, from 0',
    data_group Nullable(Int64) COMMENT 'Its data-parallel group, from 0',
    bucket Int64 COMMENT 'The column of a heat map: a run of whole steps, from 0',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'When the bucket began; null in a trace with no dates',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'When it ended',
    work_ratio Nullable(Float64) COMMENT 'Its own work over that of like ranks; 1.1 is 10% slower',
    wait_share Nullable(Float64) COMMENT 'Share of the time that it waited for other ranks, 0 to 1',
    is_blamed Bool COMMENT 'A finding blames it'
) COMMENT 'Each rank over time, in at most 64 buckets and about 131,072 rows a launch'
AS SELECT * EXCEPT run FROM result_rank_work
WHERE cityHash64(job_id, run) IN (SELECT cityHash64(job_id, run) FROM result_pointers FINAL);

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
GROUP BY job_id, launch, position, rank, host, gpu, pod, slurm_node, rack, switch, nvlink_domain;
