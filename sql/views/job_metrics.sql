CREATE OR REPLACE VIEW job_metrics (
    job_id String COMMENT 'The job, as in `jobs`',
    attempt Int64 COMMENT 'The attempt, counted from 1; 0 for samples outside any',
    metric String COMMENT 'util, tensor_active, power_w, sm_clock_mhz or gpu_temp_c, as in `gpu_metrics`',
    time DateTime64(6, 'UTC') COMMENT 'The last sample of the stretch',
    gpus Int64 COMMENT 'GPUs that reported it in the stretch',
    low Float64 COMMENT 'The mean of the GPU with the lowest',
    mean Float64 COMMENT 'The mean over those GPUs',
    high Float64 COMMENT 'The mean of the GPU with the highest'
) COMMENT 'One metric of the GPUs of a job, in one of up to 150 stretches. It is kept after the samples expire'
AS SELECT * EXCEPT run FROM result_job_metrics
WHERE IS_CURRENT_RUN
