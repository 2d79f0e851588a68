CREATE OR REPLACE VIEW progress (
    job_id String COMMENT 'The job, as in `jobs`',
    attempt Int64 COMMENT 'The attempt, counted from 1',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'The first progress of the stretch; null when the attempt has shown none',
    end DateTime64(6, 'UTC') COMMENT 'Its last progress, or else the start of the attempt',
    step Nullable(Int64) COMMENT 'The last step logged',
    usual_gap_s Nullable(Float64) COMMENT 'Seconds between logged steps, towards its end',
    overdue DateTime64(6, 'UTC') COMMENT 'When the silence after it is longer than the past of the job explains',
    allowed_for String COMMENT 'What sets that time, such as its steps, start-up or a checkpoint',
    silence Nullable(String) COMMENT 'stalled; unheard when the telemetry stopped instead; null when neither is known',
    resumed Nullable(DateTime64(6, 'UTC')) COMMENT 'The next progress of the same attempt',
    heard Nullable(DateTime64(6, 'UTC')) COMMENT 'For a running attempt, the last word from those who report its progress',
    silent_hosts Array(String) COMMENT 'For a running attempt, its hosts whose collectors have stopped',
    last_collective Nullable(DateTime64(6, 'UTC')) COMMENT 'The last collective of the attempt'
) COMMENT 'One stretch of steady progress, and the silence after it'
AS SELECT * EXCEPT run FROM result_progress
WHERE IS_CURRENT_RUN
