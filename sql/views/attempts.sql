CREATE OR REPLACE VIEW attempts (
    job_id String COMMENT 'The job, as in `jobs`',
    attempt Int64 COMMENT 'The attempt, counted from 1',
    state Nullable(String) COMMENT 'How it ended, in Slurm words',
    submit Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was submitted',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'Start of the allocation, or the first evidence',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'End of the allocation, or the last evidence',
    gpus Nullable(Int64) COMMENT 'GPUs held',
    gpu_hours Nullable(Float64) COMMENT 'Allocated GPU-hours',
    hosts Array(String) COMMENT 'Hosts held',
    first_step Nullable(Int64) COMMENT 'First step run',
    last_step Nullable(Int64) COMMENT 'Last step known to have run',
    cause Nullable(String) COMMENT 'Why it ended: completed, xid, node_failure, hardware_error, preempted, out_of_memory, storage_error, program_error, cuda_error, network_error, watchdog, time_limit, resized, requeued, cancelled, crash or unknown; null while no end is known',
    cause_detail Nullable(String) COMMENT 'The line or record that shows the cause',
    failed_node Nullable(String) COMMENT 'The host that the scheduler blames for that end',
    charged_to Nullable(String) COMMENT 'Who answers for that end: provider, platform, user or unknown',
    is_interruption Bool COMMENT 'True when nobody planned the end, so not for a time limit, preemption, requeue, resize or cancellation',
    detection_s Nullable(Float64) COMMENT 'Seconds from its last progress to its end, when that end was not in good order',
    queue_s Nullable(Float64) COMMENT 'Seconds to its start from its submission, or from the end of the attempt before if that is later',
    repeated_steps Nullable(Int64) COMMENT 'Its steps that a later resume threw away'
) COMMENT 'One allocation, or one restart of the trainer inside it'
AS SELECT * EXCEPT run FROM result_attempts
WHERE IS_CURRENT_RUN
