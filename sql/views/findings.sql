CREATE OR REPLACE VIEW findings (
    job_id Nullable(String) COMMENT 'The job, as in `jobs`; null for a finding about nodes alone',
    kind String COMMENT 'What was found, such as slow_rank, hang, gpu_fault, failed_check or lemon_node',
    ranks Array(Int64) COMMENT 'Global ranks blamed, and only those',
    hosts Array(String) COMMENT 'Hosts of the blamed ranks, where known',
    gpus Array(String) COMMENT 'GPUs of the blamed ranks, where known',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'When it began',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was last seen',
    confidence Float64 COMMENT 'A grade from 0 to 1, not a probability',
    cost_gpu_hours Nullable(Float64) COMMENT 'GPU-hours lost, over all GPUs of the job; null if unknown, or for a hang whose gpu_fault has its price. That of a lemon_node repeats those of the attempts it failed',
    slowdown Nullable(Float64) COMMENT 'Step time over step time without this cause, while it lasted',
    lost_gpu_hours_per_hour Nullable(Float64) COMMENT 'GPU-hours lost in each hour that it lasts',
    restart_pays Nullable(Bool) COMMENT 'Restarting now without the blamed hosts would save time; null if unknown, or if a restart is no cure',
    restart_pays_after_s Nullable(Float64) COMMENT 'How long the job must run on for that restart to pay',
    summary String COMMENT 'The finding, in a sentence',
    evidence Array(String) COMMENT 'What it rests on',
    action String COMMENT 'What to do',
    attempt Nullable(Int64) COMMENT 'The attempt that a gpu_fault ended, for that fault and for the hang that it set off',
    fault_id Nullable(String) COMMENT 'The fault, as in `faults`, for a gpu_fault',
    finding_id String COMMENT 'What `flopledger report --finding` takes'
) COMMENT 'A cause of loss, with its evidence and price'
AS SELECT * EXCEPT run FROM result_findings
WHERE IS_CURRENT_RUN
UNION ALL
SELECT
    NULL, kind, emptyArrayInt64(), hosts, gpus, start, end, confidence, cost_gpu_hours,
    NULL, NULL, NULL, NULL, summary, evidence, action, NULL, fault_id, finding_id
FROM result_fleet_findings FINAL WHERE NOT is_retracted
