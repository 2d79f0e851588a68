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
WHERE IS_CURRENT_RUN
