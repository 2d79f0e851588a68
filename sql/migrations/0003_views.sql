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
    stalled_since Nullable(DateTime64(6, 'UTC')) COMMENT 'For a running job that has stalled, its last progress',
    is_live Bool COMMENT 'True when a collector, agent or trainer has reported it to the service; false when it was only imported',
    gpus Nullable(Int64) COMMENT 'GPUs of the largest attempt',
    gpu_model Nullable(String) COMMENT 'The GPU, as its source names it',
    gpu_type Nullable(String) COMMENT 'The same by its name in the catalogue, such as H100, so that all sources agree',
    gpu_hours Nullable(Float64) COMMENT 'Allocated GPU-hours over all attempts',
    cost Nullable(Float64) COMMENT 'Those hours at the price of their time; null unless all have a price',
    price_source Nullable(String) COMMENT 'The pools in `contracts` whose prices were used, --price, or no price',
    pool Nullable(String) COMMENT 'The contracted GPUs that it ran on, as in `contracts`',
    energy_kwh Nullable(Float64) COMMENT 'Drawn by its GPUs; null unless power samples cover 90% of its GPU-hours',
    attempts Int64 COMMENT 'Number of attempts that started',
    steps Nullable(Int64) COMMENT 'Steps run, repeats included',
    repeated_steps Nullable(Int64) COMMENT 'Steps thrown away by a later resume; a lower bound when logging is sparse',
    median_step_s Nullable(Float64) COMMENT 'Median step time in seconds, warm-up included',
    tokens_per_s Nullable(Float64) COMMENT 'Tokens a second over all GPUs, without warm-up and hangs',
    model Nullable(String) COMMENT 'Where the model shape came from',
    attention Nullable(String) COMMENT 'The attention rule behind flops_per_token: causal, full or none',
    flops_rule Nullable(String) COMMENT 'The attention rule, and any window, multi-token prediction or LoRA, in words',
    flops_per_token Nullable(Float64) COMMENT 'Model FLOPs of one token, forward and backward, with no recomputation',
    tflops_per_gpu Nullable(Float64) COMMENT 'Model TFLOP/s of one GPU, without warm-up and hangs',
    peak_tflops Nullable(Float64) COMMENT 'Dense peak of one GPU that MFU is measured against',
    peak_source Nullable(String) COMMENT 'Where that peak is published',
    precision Nullable(String) COMMENT 'The precision of that peak',
    precision_assumed Bool COMMENT 'True when no input states the precision',
    mfu Nullable(Float64) COMMENT 'Model FLOPs utilisation, 0 to 1',
    mfu_source Nullable(String) COMMENT 'steps, or counters for an estimate from tensor activity',
    effective_mfu Nullable(Float64) COMMENT 'Model FLOPs of kept steps over allocated time times the peak',
    recompute Nullable(String) COMMENT 'full or selective when the job recomputes activations',
    hfu Nullable(Float64) COMMENT 'Hardware FLOPs utilisation: mfu with the recomputed FLOPs; null when the job does not recompute',
    trainer_tflops_per_gpu Nullable(Float64) COMMENT 'Median TFLOP/s of one GPU as the trainer printed it, or as its MFU and peak imply, in the longest attempt',
    trainer_mfu Nullable(Float64) COMMENT 'Median MFU as the trainer printed it; null when it used a default peak for an unknown GPU',
    trainer_difference Nullable(String) COMMENT 'The likely reason that the figures of the trainer differ from these by over 2%',
    goodput Nullable(Float64) COMMENT 'productive over allocated less unknown, 0 to 1',
    goodput_source Nullable(String) COMMENT 'steps, collectives or counters',
    runtime_goodput Nullable(Float64) COMMENT 'goodput with straggler and data_wait counted as productive',
    scheduling_goodput Nullable(Float64) COMMENT 'Time holding GPUs over time from first submission to last end',
    ettr Nullable(Float64) COMMENT 'Productive, straggler and data_wait time of one GPU over time from first submission to last end',
    coverage Nullable(Float64) COMMENT '1 less unknown over allocated',
    recent_goodput Nullable(Float64) COMMENT 'Productive time over elapsed time, queueing included, in the last 24 hours of an unfinished job',
    target_step Nullable(Int64) COMMENT 'The step at which training is to stop',
    remaining_s Nullable(Float64) COMMENT 'Seconds from the last kept step to target_step, at the recent step time and recent_goodput',
    expected_end Nullable(DateTime64(6, 'UTC')) COMMENT 'end plus remaining_s, for a job that has not been seen to end',
    time_to_train_s Nullable(Float64) COMMENT 'MLPerf run_start to run_stop of a successful run, in seconds, unscaled',
    ranks Nullable(Int64) COMMENT 'Ranks that NCCL traces or dumps speak of',
    collectives Nullable(Int64) COMMENT 'Distinct collectives in NCCL traces or dumps',
    collective_coverage Nullable(Float64) COMMENT 'Inspector records present over those that the sequence numbers imply',
    slowdown Nullable(Float64) COMMENT 'Traced time over the same without the slow ranks; null when none was found',
    counter_mfu Nullable(Float64) COMMENT 'The estimate from tensor activity, also where the steps give mfu',
    benchmark Nullable(String) COMMENT 'The MLPerf benchmark that this is a result of',
    score_factor Nullable(Float64) COMMENT 'What MLPerf multiplies the time to train by, from scaling.json',
    inputs Array(String) COMMENT 'Paths of the inputs that make this job',
    missing_inputs Array(String) COMMENT 'Further inputs that would sharpen the answer, most useful first',
    notes Array(String) COMMENT 'Assumptions made, and the reasons for unknown figures'
) COMMENT 'One training run, with all its attempts'
AS SELECT * EXCEPT run FROM result_jobs
WHERE cityHash64(job_id, run) IN (SELECT cityHash64(job_id, run) FROM result_pointers FINAL);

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
    steps_redone Nullable(Int64) COMMENT 'Its steps that a later resume threw away'
) COMMENT 'One allocation, or one restart of the trainer inside it'
AS SELECT * EXCEPT run FROM result_attempts
WHERE cityHash64(job_id, run) IN (SELECT cityHash64(job_id, run) FROM result_pointers FINAL);

CREATE OR REPLACE VIEW ledger (
    job_id String COMMENT 'The job, as in `jobs`',
    attempt Int64 COMMENT 'The attempt, counted from 1',
    entry String COMMENT 'productive, startup, restore, checkpoint, eval, data_wait, straggler, stall, lost_work, teardown, idle or unknown',
    charged_to Nullable(String) COMMENT 'provider, platform, user or unknown; null for productive time. An entry has a row for each',
    gpu_seconds Float64 COMMENT 'GPU-seconds under this entry; an entry with none has no row',
    cost Nullable(Float64) COMMENT 'The same at the price of a GPU-hour'
) COMMENT 'Every allocated GPU-second, under exactly one entry'
AS SELECT * EXCEPT run FROM result_ledger
WHERE cityHash64(job_id, run) IN (SELECT cityHash64(job_id, run) FROM result_pointers FINAL);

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
WHERE cityHash64(job_id, run) IN (SELECT cityHash64(job_id, run) FROM result_pointers FINAL);

CREATE OR REPLACE VIEW findings (
    job_id Nullable(String) COMMENT 'The job, as in `jobs`; null for a finding about nodes alone',
    kind String COMMENT 'What was found, such as slow_rank, hang, gpu_fault, failed_check or lemon_node',
    ranks Array(Int64) COMMENT 'Global ranks blamed, and only those',
    hosts Array(String) COMMENT 'Hosts of the blamed ranks, where known',
    gpus Array(String) COMMENT 'GPUs of the blamed ranks, where known',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'When it began',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was last seen',
    confidence Float64 COMMENT 'A grade from 0 to 1, not a probability',
    cost_gpu_hours Nullable(Float64) COMMENT 'GPU-hours lost, over all GPUs of the job',
    slowdown Nullable(Float64) COMMENT 'Step time over step time without this cause, while it lasted',
    lost_gpu_hours_per_hour Nullable(Float64) COMMENT 'GPU-hours lost in each hour that it lasts',
    restart_pays Nullable(Bool) COMMENT 'Restarting now without the blamed hosts would save time; null if unknown, or if a restart is no cure',
    restart_pays_after_s Nullable(Float64) COMMENT 'How long the job must run on for that restart to pay',
    summary String COMMENT 'The finding, in a sentence',
    evidence Array(String) COMMENT 'What it rests on',
    action String COMMENT 'What to do',
    attempt Nullable(Int64) COMMENT 'The attempt that a gpu_fault ended. A hang has it too when such a fault prices the same stall: leave that hang out of a sum',
    fault_id Nullable(String) COMMENT 'The fault, as in `faults`, for a gpu_fault',
    finding_id String COMMENT 'What `flopledger report --finding` takes'
) COMMENT 'A cause of loss, with its evidence and price'
AS SELECT * EXCEPT run FROM result_findings
WHERE cityHash64(job_id, run) IN (SELECT cityHash64(job_id, run) FROM result_pointers FINAL)
UNION ALL
SELECT
    NULL, kind, emptyArrayInt64(), hosts, gpus, start, end, confidence, cost_gpu_hours,
    NULL, NULL, NULL, NULL, summary, evidence, action, NULL, fault_id, finding_id
FROM result_fleet_findings FINAL WHERE NOT is_retracted;

CREATE OR REPLACE VIEW gpu_metrics (
    gpu String COMMENT 'The UUID, or else the host with the PCI address or index',
    time Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was sampled; null for a saved page with no timestamps',
    util Nullable(Float64) COMMENT 'Share of time with a kernel running, 0 to 1',
    memory_util Nullable(Float64) COMMENT 'Share of time with memory being read or written, 0 to 1',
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
    memory_free_mib Nullable(Float64) COMMENT 'Free memory, in MiB',
    nvlink_bytes_per_s Nullable(Float64) COMMENT 'NVLink traffic over all links, in bytes a second',
    xid Nullable(Int64) COMMENT 'The latest Xid code, which stands until another replaces it; 0 for none',
    recent_xid Nullable(Int64) COMMENT 'The highest Xid code that the exporter counted in its last window',
    clock_events Nullable(Int64) COMMENT 'Bit mask of the reasons for a lowered clock',
    power_violation_s Nullable(Float64) COMMENT 'Seconds so far with the clock lowered for power',
    thermal_violation_s Nullable(Float64) COMMENT 'Seconds so far with the clock lowered for heat',
    pcie_replays Nullable(Int64) COMMENT 'PCIe replays so far',
    ecc_double_bit_errors Nullable(Int64) COMMENT 'Double-bit ECC errors since the driver loaded',
    remapped_rows_correctable Nullable(Int64) COMMENT 'Memory rows remapped after correctable errors',
    remapped_rows_uncorrectable Nullable(Int64) COMMENT 'Memory rows remapped after uncorrectable errors',
    row_remap_failed Nullable(Int64) COMMENT '1 if a row remap has failed',
    row_remap_pending Nullable(Int64) COMMENT '1 while a row remap waits for a reset',
    ecc_single_bit_errors Nullable(Int64) COMMENT 'Corrected ECC errors since the driver loaded',
    nvlink_crc_errors Nullable(Int64) COMMENT 'NVLink flow-control CRC errors so far, over all links',
    nvlink_replays Nullable(Int64) COMMENT 'NVLink replays so far, over all links',
    nvlink_recoveries Nullable(Int64) COMMENT 'Times that an NVLink had to be retrained',
    activity_blank Bool COMMENT 'True when a reading of activity was blank or impossible',
    holders Array(String) COMMENT 'The pods, as namespace/pod, or Slurm jobs that the exporter named',
    is_shared Bool COMMENT 'True when several holders took turns on the GPU, or on one of its slices'
) COMMENT 'One sample of one GPU. Over MIG slices, shares are averaged by size, memory is summed and the rest is the largest'
AS WITH merged AS (SELECT
    s.gpu AS gpu,
    s.time AS time,
    s.page AS page,
    avg(s.util) AS util,
    avg(s.memory_util) AS memory_util,
    sum(s.tensor_active * ifNull(s.slice_size, 1)) / sumIf(ifNull(s.slice_size, 1), s.tensor_active IS NOT NULL) AS tensor_active,
    sum(s.sm_active * ifNull(s.slice_size, 1)) / sumIf(ifNull(s.slice_size, 1), s.sm_active IS NOT NULL) AS sm_active,
    sum(s.engine_active * ifNull(s.slice_size, 1)) / sumIf(ifNull(s.slice_size, 1), s.engine_active IS NOT NULL) AS engine_active,
    sum(s.dram_active * ifNull(s.slice_size, 1)) / sumIf(ifNull(s.slice_size, 1), s.dram_active IS NOT NULL) AS dram_active,
    max(s.power_w) AS power_w,
    max(s.energy_j) AS energy_j,
    max(s.sm_clock_mhz) AS sm_clock_mhz,
    max(s.memory_clock_mhz) AS memory_clock_mhz,
    max(s.gpu_temp_c) AS gpu_temp_c,
    max(s.memory_temp_c) AS memory_temp_c,
    sum(s.memory_used_mib) AS memory_used_mib,
    sum(s.memory_free_mib) AS memory_free_mib,
    max(s.nvlink_bytes_per_s) AS nvlink_bytes_per_s,
    toInt64(max(s.xid)) AS xid,
    toInt64(max(s.recent_xid)) AS recent_xid,
    toInt64(max(s.clock_events)) AS clock_events,
    max(s.power_violation_s) AS power_violation_s,
    max(s.thermal_violation_s) AS thermal_violation_s,
    toInt64(max(s.pcie_replays)) AS pcie_replays,
    toInt64(max(s.ecc_double_bit_errors)) AS ecc_double_bit_errors,
    toInt64(max(s.remapped_rows_correctable)) AS remapped_rows_correctable,
    toInt64(max(s.remapped_rows_uncorrectable)) AS remapped_rows_uncorrectable,
    toInt64(max(s.row_remap_failed)) AS row_remap_failed,
    toInt64(max(s.row_remap_pending)) AS row_remap_pending,
    toInt64(max(s.ecc_single_bit_errors)) AS ecc_single_bit_errors,
    toInt64(max(s.nvlink_crc_errors)) AS nvlink_crc_errors,
    toInt64(max(s.nvlink_replays)) AS nvlink_replays,
    toInt64(max(s.nvlink_recoveries)) AS nvlink_recoveries,
    toBool(max(ifNull(s.activity_blank, false))) AS activity_blank,
    arraySort(groupUniqArrayArrayIf(splitByChar(',', ifNull(s.holders, '')), s.holders IS NOT NULL)) AS holders,
    toBool(max(position(ifNull(s.holders, ''), ',') > 0)) AS is_shared
FROM gpu_samples AS s FINAL
WHERE s.stream IN (SELECT stream FROM streams)
GROUP BY s.gpu, s.time, s.page)
-- Two branches, since a filter on time cannot reach the table's index through an if().
SELECT * EXCEPT page FROM merged WHERE page = 0
UNION ALL
SELECT * EXCEPT page REPLACE (NULL AS time)
FROM (SELECT * FROM merged WHERE page != 0 AND time = toDateTime64(0, 6, 'UTC'));

CREATE OR REPLACE VIEW gpu_slices (
    gpu String COMMENT 'The physical GPU, as in `gpus`',
    slice String COMMENT 'The MIG instance, or the AMD partition',
    time Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was sampled; null for a saved page with no timestamps',
    slice_size Nullable(Int64) COMMENT 'The compute units of a MIG instance, such as 3 for 3g.40gb',
    tensor_active Nullable(Float64) COMMENT 'Share of its cycles with tensor cores busy, 0 to 1',
    sm_active Nullable(Float64) COMMENT 'Share of its cycles with an SM busy, 0 to 1',
    engine_active Nullable(Float64) COMMENT 'Share of time with its compute engine busy, 0 to 1',
    memory_used_mib Nullable(Float64) COMMENT 'Its memory in use, in MiB',
    holders Array(String) COMMENT 'The pods, as namespace/pod, or Slurm jobs that the exporter named'
) COMMENT 'One sample of one slice of a GPU'
AS SELECT
    s.gpu AS gpu, s.slice AS slice, if(s.page = 0, s.time, NULL) AS time, s.slice_size,
    s.tensor_active, s.sm_active, s.engine_active, s.memory_used_mib,
    arrayFilter(holder -> holder != '', splitByChar(',', ifNull(s.holders, ''))) AS holders
FROM gpu_samples AS s FINAL
WHERE s.slice != '' AND s.stream IN (SELECT stream FROM streams);

-- A line's GPU is the UUID that the driver last printed for its address, or else the one that
-- telemetry puts there.
CREATE OR REPLACE VIEW kernel_xids (
    gpu String COMMENT 'The GPU, as in `gpus`',
    uuid Nullable(String) COMMENT 'Its UUID, if the kernel log gives it',
    host Nullable(String) COMMENT 'The host, if the kernel log gives it',
    pci String COMMENT 'The PCI address, without its function',
    time Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was logged; null when the line has no year',
    prefix String COMMENT 'What stood before the message, such as a date with no year',
    kind String COMMENT 'xid, sxid for an NVSwitch, off_bus for a GPU lost with no Xid, or pcie for a bus error',
    code Int64 COMMENT 'The Xid or SXid; 0 for the other kinds',
    pid Nullable(Int64) COMMENT 'The process that the driver names',
    process Nullable(String) COMMENT 'The name of that process',
    message String COMMENT 'What follows the code',
    node String COMMENT 'The host as in `nodes`, or else the file',
    yearless Nullable(DateTime64(6, 'UTC')) COMMENT 'The local date of a line with no year, as if it were UTC in 2024',
    uptime_s Nullable(Float64) COMMENT 'Seconds since the boot, if the line gives them',
    stream UInt64 COMMENT 'Tells one file or live feed from another'
) COMMENT 'One line of a kernel log about a fault of a GPU or NVSwitch. One fault can print hundreds'
AS WITH
    lines AS (
        SELECT *, (ifNull(toUnixTimestamp64Micro(time), 0), ifNull(line, 0)) AS at
        FROM gpu_xids FINAL
        WHERE stream IN (SELECT stream FROM streams)
    ),
    arrayLast(naming -> naming.1 <= x.at, n.namings).2 AS earlier_uuid,
    nullIf(if(earlier_uuid != '', earlier_uuid, n.namings[1].2), '') AS named_uuid
SELECT
    multiIf(
        d.gpu != '' AND (named_uuid IS NULL OR d.has_no_uuid), d.gpu,
        ifNull(named_uuid, concat(x.node, '/', x.pci))
    ) AS gpu,
    named_uuid AS uuid, x.host AS host, x.pci AS pci, x.time AS time, x.prefix AS prefix,
    x.kind AS kind, x.code AS code, x.pid AS pid, x.process AS process, x.message AS message,
    x.node AS node, x.yearless AS yearless, x.uptime_s AS uptime_s, x.stream AS stream
FROM lines AS x
LEFT JOIN (
    SELECT node, pci, arraySort(groupArray((at, message))) AS namings
    FROM lines WHERE kind = 'uuid' GROUP BY node, pci
) AS n ON x.node = n.node AND x.pci = n.pci
LEFT JOIN (
    SELECT
        if(match(ifNull(host, ''), '^[0-9]+[.]'), ifNull(host, ''), lower(splitByChar('.', ifNull(host, ''))[1])) AS node,
        extract(lower(ifNull(pci, '')), '([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})(?:[.][0-9])?$') AS address,
        max(g.gpu) AS gpu,
        max(uuid) IS NULL AS has_no_uuid
    FROM gpu_devices AS g
    WHERE stream IN (SELECT stream FROM streams) AND host IS NOT NULL
    GROUP BY node, address
    HAVING uniqExact(g.gpu) = 1
) AS d ON x.node = d.node AND x.pci = d.address
WHERE x.kind != 'uuid';

-- The gauge keeps its code until another replaces it, so only a change is news. Newer exporters have
-- no such series until the first error, so its appearing after a whole scrape without it is one too.
CREATE OR REPLACE VIEW xid_events (
    gpu String COMMENT 'The GPU, as in `gpus`',
    time Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was logged or first sampled; null when the line has no year',
    code Int64 COMMENT 'The Xid',
    source String COMMENT 'kernel, or gauge for a change that no kernel line of the five minutes before explains',
    message String COMMENT 'What follows the code in a kernel line'
) COMMENT 'One kernel Xid line, or one change of the Xid gauge'
AS SELECT gpu, time, code, 'kernel' AS source, message FROM kernel_xids WHERE kind = 'xid'
UNION ALL
SELECT c.gpu AS gpu, c.time AS time, c.code AS code, 'gauge' AS source, '' AS message
FROM (
    SELECT
        gpu, time, toInt64(ifNull(max(xid), -1)) AS code,
        anyLast(toInt64(max(xid))) OVER (PARTITION BY gpu ORDER BY time ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS earlier,
        min(time) OVER (PARTITION BY gpu, max(stream)) AS watched_from
    FROM gpu_samples FINAL
    WHERE page = 0 AND stream IN (SELECT stream FROM streams)
        AND gpu IN (SELECT gpu FROM gpu_samples WHERE xid > 0)
    GROUP BY gpu, time
) AS c
LEFT JOIN (
    SELECT gpu, code, groupArray(time) AS times FROM kernel_xids WHERE kind = 'xid' GROUP BY gpu, code
) AS k ON c.gpu = k.gpu AND c.code = k.code
WHERE c.code > 0
    AND ifNull(c.earlier != c.code, c.watched_from <= c.time - INTERVAL 10 SECOND)
    AND NOT arrayExists(logged -> dateDiff('second', logged, c.time) BETWEEN -30 AND 300, k.times);

CREATE OR REPLACE VIEW gpu_hourly (
    gpu String COMMENT 'The GPU, as in `gpus`',
    hour DateTime('UTC') COMMENT 'The start of the hour',
    samples UInt64 COMMENT 'Distinct times sampled in it',
    util Nullable(Float64) COMMENT 'Mean share of time with a kernel running, 0 to 1',
    tensor_active Nullable(Float64) COMMENT 'Mean share of cycles with tensor cores busy, 0 to 1',
    power_w Nullable(Float64) COMMENT 'Mean board power in watts',
    sm_clock_mhz Nullable(Float64) COMMENT 'Mean SM clock in MHz',
    max_gpu_temp_c Nullable(Float64) COMMENT 'Highest GPU temperature in degrees Celsius'
) COMMENT 'One hour of one GPU, kept after its samples expire'
AS SELECT * FROM gpu_rollups FINAL;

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
    xids Array(Int64) COMMENT 'Distinct Xid codes in kernel logs and gauges, however old',
    notes Array(String) COMMENT 'What to know before trusting these figures'
) COMMENT 'One physical GPU, with the means of its samples'
AS SELECT
    p.gpu AS gpu, max(p.uuid) AS uuid, max(p.host) AS host, max(p.`index`) AS `index`,
    max(p.model) AS model, sum(p.samples) AS samples, max(p.util) AS util,
    max(p.tensor_active) AS tensor_active, max(p.power_w) AS power_w,
    max(p.sm_clock_mhz) AS sm_clock_mhz,
    arraySort(arrayFilter(code -> code > 0, groupUniqArrayArray(p.xids))) AS xids,
    arrayFilter(note -> note != '', [
        if(xids = [45], 'Xid 45 follows another error, which may have been missed: see the kernel log.', ''),
        if(max(p.is_shared), 'Several pods or jobs shared this GPU; its readings are counted once.', '')
    ]) AS notes
FROM (
    SELECT
        gpu, uuid, host, `index`, model, toInt64(0) AS samples, NULL AS util, NULL AS tensor_active,
        NULL AS power_w, NULL AS sm_clock_mhz, emptyArrayInt64() AS xids, false AS is_shared
    FROM gpu_devices
    WHERE stream IN (SELECT stream FROM streams)
    UNION ALL
    SELECT
        gpu, NULL, NULL, NULL, NULL, toInt64(count()), avg(util), avg(tensor_active), avg(power_w),
        avg(sm_clock_mhz), arrayConcat(groupUniqArray(xid), groupUniqArray(recent_xid)), max(is_shared)
    FROM gpu_metrics
    GROUP BY gpu
    UNION ALL
    SELECT gpu, uuid, host, NULL, NULL, toInt64(0), NULL, NULL, NULL, NULL, [code], false
    FROM kernel_xids WHERE kind != 'sxid'
) AS p
GROUP BY p.gpu;

CREATE OR REPLACE VIEW inputs (
    path String COMMENT 'Its absolute path when imported',
    format String COMMENT 'The format detected',
    records Int64 COMMENT 'Records read',
    skipped Int64 COMMENT 'Records that could not be read',
    warnings Array(String) COMMENT 'What was skipped or assumed, and why',
    imported DateTime64(6, 'UTC') COMMENT 'When it was imported'
) COMMENT 'One imported file'
AS SELECT path, format, records, skipped, warnings, imported FROM streams FINAL;

CREATE OR REPLACE VIEW node_outages (
    host String COMMENT 'The node, as in `nodes`',
    cluster Nullable(String) COMMENT 'The cluster that its events name',
    reason String COMMENT 'Why it was taken out, in the words of the scheduler',
    start DateTime64(6, 'UTC') COMMENT 'The first node_down with this reason',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'The next node_up with this reason, or with none; null while it is still down',
    down_s Float64 COMMENT 'Seconds from start to end; with no end, to the first job that was then scheduled on the node, or else to the latest event or attempt in the store',
    provider Nullable(String) COMMENT 'The provider that its node_down names',
    is_planned Bool COMMENT 'True when the reason speaks of maintenance, an upgrade or scaling, and of no fault'
) COMMENT 'One stretch of a node out of service for one reason. Those with different reasons can overlap'
AS WITH (
    SELECT max(latest) FROM (
        SELECT toNullable(max(time)) AS latest FROM job_events
        WHERE stream IN (SELECT stream FROM streams)
        UNION ALL SELECT max(end) FROM attempts
    )
) AS as_of, (
-- No outage that is still open began before this, which spares reading the jobs that did.
    SELECT minOrNull(time) FROM (
        SELECT
            time, event,
            countIf(event = 'node_up') OVER (PARTITION BY cluster, hosts, reason ORDER BY time DESC)
                + countIf(event = 'node_up' AND reason = '') OVER (PARTITION BY cluster, hosts ORDER BY time DESC) AS returns
        FROM job_events
        WHERE job = '' AND event IN ('node_down', 'node_up') AND stream IN (SELECT stream FROM streams)
    )
    WHERE event = 'node_down' AND returns = 0
) AS open_since
SELECT
    host, nullIf(named_cluster, '') AS cluster, reason, min(time) AS start, next_up AS end,
    dateDiff('microsecond', start, coalesce(end, arrayReduce('minOrNull', arrayFilter(
        (job_start, job_cluster) -> job_start > start + INTERVAL 1 MINUTE
            AND (job_cluster IN ('', lowerUTF8(named_cluster)) OR named_cluster = ''),
        any(job_starts), any(job_clusters)
    )), as_of, start)) / 1e6 AS down_s,
    max(named_provider) AS provider,
    toBool(
        match(reason, '(?i)\\b(maint|planned|scheduled|upgrad|reserv|reimag|decommis|scale.?down|power(ed|ing)?.?(down|sav))')
        AND NOT match(reason, '(?i)fail|error|fault|xid|ecc|unexpected|not respond')
    ) AS is_planned
FROM (
    SELECT
        host, named_cluster, named_provider, reason, time, event,
        arrayReduce('min', [
            min(if(event = 'node_up', time, NULL))
                OVER (PARTITION BY named_cluster, host, reason ORDER BY time DESC),
            min(if(event = 'node_up' AND reason = '', time, NULL))
                OVER (PARTITION BY named_cluster, host ORDER BY time DESC)
        ]) AS next_up
    FROM (
-- Each item of a Slurm host list, such as r[1-2]n[08-10,12], is the product of its pieces.
        SELECT
            toString(cluster) AS named_cluster, provider AS named_provider, reason, time, event,
            arrayJoin(extractAll(hosts, '(?:[^,\\s\\[\\]]|\\[[^\\]]*\\])+')) AS item,
            arrayJoin(arrayFold(
                (names, choices) -> arrayFlatten(arrayMap(n -> arrayMap(c -> concat(n, c), choices), names)),
                arrayMap(
                    piece -> if(startsWith(piece, '['), arrayFlatten(arrayMap(
                        ends -> arrayMap(
                            n -> leftPad(toString(n), greatest(length(ends[1]), length(toString(n))), '0'),
                            range(toUInt64(ends[1]), toUInt64(ends[-1]) + 1)
                        ),
                        arrayMap(r -> splitByChar('-', r), extractAll(if(startsWith(piece, '['), piece, ''), '[0-9-]+'))
                    )), [piece]),
                    extractAll(item, '\\[[^\\]]*\\]|[^\\[]+')
                ),
                ['']
            )) AS name,
            if(match(name, '^[0-9]+\\.'), name, lower(splitByChar('.', name)[1])) AS host
        FROM job_events
        WHERE job = '' AND event IN ('node_down', 'node_up') AND stream IN (SELECT stream FROM streams)
    )
) AS events
-- A saved listing never says that a node came back, but a scheduler starts no job on one that is out.
GLOBAL LEFT JOIN (
    SELECT
        if(match(arrayJoin(a.hosts) AS own, '^[0-9]+\\.'), own, lower(splitByChar('.', own)[1])) AS held_host,
        groupArray(assumeNotNull(a.start)) AS job_starts, groupArray(lowerUTF8(ifNull(j.cluster, ''))) AS job_clusters
    FROM attempts AS a GLOBAL JOIN (SELECT job_id, cluster FROM jobs) AS j ON a.job_id = j.job_id
    WHERE a.attempt = 1 AND a.queue_s IS NOT NULL AND a.start > open_since
    GROUP BY held_host
) AS scheduled ON if(events.next_up IS NULL, events.host, '') = scheduled.held_host
WHERE event = 'node_down'
GROUP BY host, named_cluster, reason, next_up;

