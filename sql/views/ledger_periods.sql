CREATE OR REPLACE VIEW ledger_periods (
    job_id String COMMENT 'The job, as in `jobs`',
    attempt Int64 COMMENT 'The attempt, counted from 1',
    entry String COMMENT 'The entry, as in `ledger`',
    charged_to Nullable(String) COMMENT 'provider, platform, user or unknown; null for productive time',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'Start of the period; null for an attempt with no dates',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'Its end, which is later than its start',
    gpu_seconds Float64 COMMENT 'GPU-seconds under this entry, spread evenly over the period',
    cost Nullable(Float64) COMMENT 'The same at the price of a GPU-hour'
) COMMENT 'The ledger with its dates. Its sums are those of `ledger`'
AS SELECT * EXCEPT run FROM result_ledger_periods
WHERE IS_CURRENT_RUN
