CREATE OR REPLACE VIEW steps (
    job_id String COMMENT 'The job, as in `jobs`',
    attempt Int64 COMMENT 'The attempt, counted from 1',
    step Nullable(Int64) COMMENT 'The step number',
    steps Int64 COMMENT 'Steps that this row stands for',
    kept_steps Int64 COMMENT 'Those of them whose progress was kept',
    time Nullable(DateTime64(6, 'UTC')) COMMENT 'When the step ended',
    step_s Nullable(Float64) COMMENT 'Seconds a step, as the trainer reported it or else from timestamps',
    tokens Nullable(Float64) COMMENT 'Tokens of all the steps of this row, over all GPUs',
    loss Nullable(Float64) COMMENT 'Training loss',
    pace Nullable(String) COMMENT 'normal, warm_up or hung'
) COMMENT 'One logged step, which stands for the unlogged steps before it'
AS SELECT * EXCEPT run FROM result_steps
WHERE IS_CURRENT_RUN
