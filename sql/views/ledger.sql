CREATE OR REPLACE VIEW ledger (
    job_id String COMMENT 'The job, as in `jobs`',
    attempt Int64 COMMENT 'The attempt, counted from 1',
    entry String COMMENT 'productive, startup, restore, checkpoint, eval, data_wait, straggler, stall, lost_work, teardown, idle or unknown',
    charged_to Nullable(String) COMMENT 'provider, platform, user or unknown; null for productive time. An entry has a row for each',
    gpu_seconds Float64 COMMENT 'GPU-seconds under this entry; an entry with none has no row',
    cost Nullable(Float64) COMMENT 'The same at the price of a GPU-hour'
) COMMENT 'Every allocated GPU-second, under exactly one entry'
AS SELECT * EXCEPT run FROM result_ledger
WHERE IS_CURRENT_RUN
