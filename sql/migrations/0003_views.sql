-- The public views. Their names and columns are kept in every later release.

CREATE OR REPLACE VIEW jobs (
    job_id String COMMENT 'The run id, the scheduler id, or a name made from the input path',
    state Nullable(String) COMMENT 'How the last attempt ended, in Slurm words; null when no input says',
    verdict String COMMENT 'The conclusion, in a sentence',
    next_step String COMMENT 'What to do about it',
    cluster Nullable(String) COMMENT 'The cluster that ran the job',
    user Nullable(String) COMMENT 'Who submitted the job',
    team Nullable(String) COMMENT 'The team, or the Slurm account',
    provider Nullable(String) COMMENT 'Who supplies the GPUs',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'Start of the first attempt',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'End of the last attempt, or its last evidence',
    gpus Nullable(Int64) COMMENT 'GPUs of the largest attempt',
    gpu_model Nullable(String) COMMENT 'The GPU, as its source names it',
    gpu_hours Nullable(Float64) COMMENT 'Allocated GPU-hours over all attempts',
    cost Nullable(Float64) COMMENT 'gpu_hours times the price of a GPU-hour',
    attempts Int64 COMMENT 'Number of attempts that started',
    steps Nullable(Int64) COMMENT 'Steps run, repeats included',
    repeated_steps Nullable(Int64) COMMENT 'Steps thrown away by a later resume; a lower bound when logging is sparse',
    median_step_s Nullable(Float64) COMMENT 'Median step time in seconds, warm-up included',
    tokens_per_s Nullable(Float64) COMMENT 'Tokens a second over all GPUs, without warm-up and hangs',
    model Nullable(String) COMMENT 'Where the model shape came from',
    attention Nullable(String) COMMENT 'The attention rule behind flops_per_token: causal, full or none',
    flops_per_token Nullable(Float64) COMMENT 'Model FLOPs of one token, forward and backward, with no recomputation',
    tflops_per_gpu Nullable(Float64) COMMENT 'Model TFLOP/s of one GPU, without warm-up and hangs',
    peak_tflops Nullable(Float64) COMMENT 'Dense peak of one GPU that MFU is measured against',
    peak_source Nullable(String) COMMENT 'Where that peak is published',
    precision Nullable(String) COMMENT 'The precision of that peak',
    precision_assumed Bool COMMENT 'True when no input states the precision',
    mfu Nullable(Float64) COMMENT 'Model FLOPs utilisation, 0 to 1',
    mfu_source Nullable(String) COMMENT 'steps, or counters for an estimate from tensor activity',
    effective_mfu Nullable(Float64) COMMENT 'Model FLOPs of kept steps over allocated time times the peak',
    goodput Nullable(Float64) COMMENT 'productive over allocated less unknown, 0 to 1',
    goodput_source Nullable(String) COMMENT 'steps, collectives or counters',
    runtime_goodput Nullable(Float64) COMMENT 'goodput with straggler and data_wait counted as productive',
    scheduling_goodput Nullable(Float64) COMMENT 'Time holding GPUs over time from first submission to last end',
    ettr Nullable(Float64) COMMENT 'Productive, straggler and data_wait time of one GPU over time from first submission to last end',
    coverage Nullable(Float64) COMMENT '1 less unknown over allocated',
    time_to_train_s Nullable(Float64) COMMENT 'MLPerf run_start to run_stop of a successful run, in seconds, unscaled',
    ranks Nullable(Int64) COMMENT 'Ranks that NCCL traces or dumps speak of',
    collectives Nullable(Int64) COMMENT 'Distinct collectives in NCCL traces or dumps',
    collective_coverage Nullable(Float64) COMMENT 'Inspector records present over those that the sequence numbers imply',
    slowdown Nullable(Float64) COMMENT 'Traced time over the same without the slow ranks; null when none was found',
    inputs Array(String) COMMENT 'Paths of the inputs that make this job',
    missing_inputs Array(String) COMMENT 'Further inputs that would sharpen the answer, most useful first',
    notes Array(String) COMMENT 'Assumptions made, and the reasons for unknown figures'
) COMMENT 'One training run, with all its attempts'
AS SELECT * EXCEPT run FROM result_jobs
WHERE (job_id, run) IN (SELECT job_id, run FROM result_pointers FINAL);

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
    last_step Nullable(Int64) COMMENT 'Last step known to have run'
) COMMENT 'One allocation, or one restart of the trainer inside it'
AS SELECT * EXCEPT run FROM result_attempts
WHERE (job_id, run) IN (SELECT job_id, run FROM result_pointers FINAL);

CREATE OR REPLACE VIEW ledger (
    job_id String COMMENT 'The job, as in `jobs`',
    attempt Int64 COMMENT 'The attempt, counted from 1',
    entry String COMMENT 'productive, startup, restore, checkpoint, eval, data_wait, straggler, stall, lost_work, teardown, idle or unknown',
    gpu_seconds Float64 COMMENT 'GPU-seconds under this entry; an entry with none has no row',
    cost Nullable(Float64) COMMENT 'The same at the price of a GPU-hour'
) COMMENT 'Every allocated GPU-second, under exactly one entry'
AS SELECT * EXCEPT run FROM result_ledger
WHERE (job_id, run) IN (SELECT job_id, run FROM result_pointers FINAL);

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
WHERE (job_id, run) IN (SELECT job_id, run FROM result_pointers FINAL);

CREATE OR REPLACE VIEW findings (
    job_id String COMMENT 'The job, as in `jobs`',
    kind String COMMENT 'slow_rank or hang',
    ranks Array(Int64) COMMENT 'Global ranks blamed, and only those',
    hosts Array(String) COMMENT 'Hosts of the blamed ranks, where known',
    gpus Array(String) COMMENT 'GPUs of the blamed ranks, where known',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'When it began',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was last seen',
    confidence Float64 COMMENT 'A grade from 0 to 1, not a probability',
    cost_gpu_hours Nullable(Float64) COMMENT 'GPU-hours lost, over all GPUs of the job',
    summary String COMMENT 'The finding, in a sentence',
    evidence Array(String) COMMENT 'What it rests on',
    action String COMMENT 'What to do'
) COMMENT 'A cause of loss, with its evidence and price'
AS SELECT * EXCEPT run FROM result_findings
WHERE (job_id, run) IN (SELECT job_id, run FROM result_pointers FINAL);

CREATE OR REPLACE VIEW gpu_metrics (
    gpu String COMMENT 'The UUID, or else the host with the PCI address or index',
    time Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was sampled; null for a saved page with no timestamps',
    util Nullable(Float64) COMMENT 'Share of time with a kernel running, 0 to 1',
    tensor_active Nullable(Float64) COMMENT 'Share of cycles with tensor cores busy, 0 to 1',
    sm_active Nullable(Float64) COMMENT 'Share of cycles with an SM busy, 0 to 1',
    engine_active Nullable(Float64) COMMENT 'Share of time with the compute engine busy, 0 to 1',
    dram_active Nullable(Float64) COMMENT 'Share of cycles with memory traffic, 0 to 1',
    power_w Nullable(Float64) COMMENT 'Board power in watts',
    energy_j Nullable(Float64) COMMENT 'Joules since the driver loaded',
    sm_clock_mhz Nullable(Float64) COMMENT 'SM clock in MHz',
    memory_clock_mhz Nullable(Float64) COMMENT 'Memory clock in MHz',
    gpu_temp_c Nullable(Float64) COMMENT 'GPU temperature in degrees Celsius',
    memory_temp_c Nullable(Float64) COMMENT 'Memory temperature in degrees Celsius',
    memory_used_mib Nullable(Float64) COMMENT 'Memory in use, in MiB',
    xid Nullable(Int64) COMMENT 'The latest Xid code, which stands until another replaces it; 0 for none',
    clock_events Nullable(Int64) COMMENT 'Bit mask of the reasons for a lowered clock',
    pcie_replays Nullable(Int64) COMMENT 'PCIe replays so far',
    ecc_double_bit_errors Nullable(Int64) COMMENT 'Double-bit ECC errors since the driver loaded',
    remapped_rows_uncorrectable Nullable(Int64) COMMENT 'Memory rows remapped after uncorrectable errors',
    row_remap_failed Nullable(Int64) COMMENT '1 if a row remap has failed'
) COMMENT 'One sample of one GPU. Over MIG slices, shares are averaged, memory is summed and the rest is the largest'
AS SELECT
    s.gpu AS gpu,
    if(s.page = 0, s.time, NULL) AS time,
    avg(s.util) AS util,
    avg(s.tensor_active) AS tensor_active,
    avg(s.sm_active) AS sm_active,
    avg(s.engine_active) AS engine_active,
    avg(s.dram_active) AS dram_active,
    max(s.power_w) AS power_w,
    max(s.energy_j) AS energy_j,
    max(s.sm_clock_mhz) AS sm_clock_mhz,
    max(s.memory_clock_mhz) AS memory_clock_mhz,
    max(s.gpu_temp_c) AS gpu_temp_c,
    max(s.memory_temp_c) AS memory_temp_c,
    sum(s.memory_used_mib) AS memory_used_mib,
    toInt64(max(s.xid)) AS xid,
    toInt64(max(s.clock_events)) AS clock_events,
    toInt64(max(s.pcie_replays)) AS pcie_replays,
    toInt64(max(s.ecc_double_bit_errors)) AS ecc_double_bit_errors,
    toInt64(max(s.remapped_rows_uncorrectable)) AS remapped_rows_uncorrectable,
    toInt64(max(s.row_remap_failed)) AS row_remap_failed
FROM gpu_samples AS s FINAL
WHERE s.stream IN (SELECT stream FROM streams)
GROUP BY s.gpu, s.time, s.page;

CREATE OR REPLACE VIEW gpus (
    gpu String COMMENT 'The UUID, or else the host with the PCI address or index',
    uuid Nullable(String) COMMENT 'The UUID',
    host Nullable(String) COMMENT 'The host, as the telemetry names it',
    `index` Nullable(Int64) COMMENT 'The index on that host',
    model Nullable(String) COMMENT 'The name that the driver gives',
    samples Int64 COMMENT 'Distinct times sampled',
    util Nullable(Float64) COMMENT 'Mean share of time with a kernel running, 0 to 1',
    tensor_active Nullable(Float64) COMMENT 'Mean share of cycles with tensor cores busy, 0 to 1',
    power_w Nullable(Float64) COMMENT 'Mean board power in watts',
    sm_clock_mhz Nullable(Float64) COMMENT 'Mean SM clock in MHz',
    xids Array(Int64) COMMENT 'Distinct Xid codes seen'
) COMMENT 'One physical GPU, with the means of its samples'
AS SELECT
    d.gpu AS gpu, d.uuid, d.host, d.`index`, d.model,
    m.samples, m.util, m.tensor_active, m.power_w, m.sm_clock_mhz, m.xids
FROM (
    SELECT gpu, max(uuid) AS uuid, max(host) AS host, max(`index`) AS `index`, max(model) AS model
    FROM gpu_devices
    WHERE stream IN (SELECT stream FROM streams)
    GROUP BY gpu
) AS d
LEFT JOIN (
    SELECT
        gpu,
        toInt64(count()) AS samples,
        avg(util) AS util,
        avg(tensor_active) AS tensor_active,
        avg(power_w) AS power_w,
        avg(sm_clock_mhz) AS sm_clock_mhz,
        arraySort(groupUniqArrayIf(assumeNotNull(xid), ifNull(xid, 0) > 0)) AS xids
    FROM gpu_metrics
    GROUP BY gpu
) AS m ON d.gpu = m.gpu;

CREATE OR REPLACE VIEW inputs (
    path String COMMENT 'Its absolute path when imported',
    format String COMMENT 'The format detected',
    records Int64 COMMENT 'Records read',
    skipped Int64 COMMENT 'Records that could not be read',
    warnings Array(String) COMMENT 'What was skipped or assumed, and why',
    imported DateTime64(6, 'UTC') COMMENT 'When it was imported'
) COMMENT 'One imported file'
AS SELECT path, format, records, skipped, warnings, imported FROM streams FINAL;
