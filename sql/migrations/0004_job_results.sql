-- An analysis writes a job's rows under a new `run`, then moves the job's pointer to it in one
-- insert. Readers therefore see all of one run or all of another.

-- A pointer to a run with no rows retracts the job. `fingerprint` sums up what the job was made of,
-- and is 0 once retracted. A shelved job is finished, and the analysis reads its facts again only
-- when something bears on it.
CREATE TABLE IF NOT EXISTS result_pointers (
    job_id String,
    run UInt64,
    fingerprint UInt64,
    is_shelved Bool
) ENGINE = ReplacingMergeTree(run)
ORDER BY job_id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- How a shelved job with logs or traces is found again, while `run` is its current one.
CREATE TABLE IF NOT EXISTS shelf_keys (
    kind LowCardinality(String),
    name String CODEC(ZSTD),
    low UInt64,
    high UInt64,
    job_id String CODEC(ZSTD),
    run UInt64 CODEC(ZSTD)
) ENGINE = ReplacingMergeTree(run)
ORDER BY (kind, name, low, high, job_id)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_jobs (
    run UInt64,
    job_id String,
    state Nullable(String),
    verdict String,
    next_step String,
    cluster Nullable(String),
    user Nullable(String),
    team Nullable(String),
    provider Nullable(String),
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    stalled_since Nullable(DateTime64(6, 'UTC')),
    is_live Bool,
    gpus Nullable(Int64),
    gpu_model Nullable(String),
    gpu_type Nullable(String),
    gpu_hours Nullable(Float64),
    cost Nullable(Float64),
    price_source Nullable(String),
    pool Nullable(String),
    energy_kwh Nullable(Float64),
    attempts Int64,
    steps Nullable(Int64),
    repeated_steps Nullable(Int64),
    median_step_s Nullable(Float64),
    tokens_per_s Nullable(Float64),
    model Nullable(String),
    attention Nullable(String),
    flops_rule Nullable(String),
    flops_per_token Nullable(Float64),
    tflops_per_gpu Nullable(Float64),
    peak_tflops Nullable(Float64),
    peak_source Nullable(String),
    precision Nullable(String),
    precision_assumed Bool,
    mfu Nullable(Float64),
    mfu_source Nullable(String),
    effective_mfu Nullable(Float64),
    recompute Nullable(String),
    hfu Nullable(Float64),
    trainer_tflops_per_gpu Nullable(Float64),
    trainer_mfu Nullable(Float64),
    trainer_difference Nullable(String),
    goodput Nullable(Float64),
    goodput_source Nullable(String),
    runtime_goodput Nullable(Float64),
    scheduling_goodput Nullable(Float64),
    ettr Nullable(Float64),
    coverage Nullable(Float64),
    recent_goodput Nullable(Float64),
    target_step Nullable(Int64),
    remaining_s Nullable(Float64),
    expected_end Nullable(DateTime64(6, 'UTC')),
    time_to_train_s Nullable(Float64),
    ranks Nullable(Int64),
    collectives Nullable(Int64),
    collective_coverage Nullable(Float64),
    slowdown Nullable(Float64),
    counter_mfu Nullable(Float64),
    benchmark Nullable(String),
    score_factor Nullable(Float64),
    inputs Array(String),
    missing_inputs Array(String),
    notes Array(String),
    definitions Int64
) ENGINE = MergeTree
ORDER BY (job_id, run)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_attempts (
    run UInt64,
    job_id String,
    attempt Int64,
    state Nullable(String),
    submit Nullable(DateTime64(6, 'UTC')),
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    gpus Nullable(Int64),
    gpu_hours Nullable(Float64),
    hosts Array(String),
    first_step Nullable(Int64),
    last_step Nullable(Int64),
    cause Nullable(String),
    cause_detail Nullable(String),
    failed_node Nullable(String),
    charged_to Nullable(String),
    is_interruption Bool,
    detection_s Nullable(Float64),
    queue_s Nullable(Float64),
    repeated_steps Nullable(Int64)
) ENGINE = MergeTree
ORDER BY (job_id, run, attempt)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_ledger (
    run UInt64,
    job_id String,
    attempt Int64,
    entry String,
    charged_to Nullable(String),
    gpu_seconds Float64,
    cost Nullable(Float64)
) ENGINE = MergeTree
ORDER BY (job_id, run, attempt, entry)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- The ledger with its dates. A stretch of one entry is one row however long it lasts, so a job
-- known from its scheduler alone has one for each attempt.
CREATE TABLE IF NOT EXISTS result_ledger_periods (
    run UInt64,
    job_id String,
    attempt Int64,
    entry LowCardinality(String),
    charged_to LowCardinality(Nullable(String)),
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    gpu_seconds Float64,
    cost Nullable(Float64)
) ENGINE = MergeTree
ORDER BY (job_id, run, attempt)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_steps (
    run UInt64,
    job_id String,
    attempt Int64,
    step Nullable(Int64),
    steps Int64,
    kept_steps Int64,
    time Nullable(DateTime64(6, 'UTC')),
    step_s Nullable(Float64),
    tokens Nullable(Float64),
    loss Nullable(Float64),
    pace Nullable(String)
) ENGINE = MergeTree
ORDER BY (job_id, run, attempt)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_progress (
    run UInt64,
    job_id String,
    attempt Int64,
    start Nullable(DateTime64(6, 'UTC')),
    end DateTime64(6, 'UTC'),
    step Nullable(Int64),
    usual_gap_s Nullable(Float64),
    overdue DateTime64(6, 'UTC'),
    allowed_for String,
    silence Nullable(String),
    resumed Nullable(DateTime64(6, 'UTC')),
    heard Nullable(DateTime64(6, 'UTC')),
    silent_hosts Array(String),
    last_collective Nullable(DateTime64(6, 'UTC'))
) ENGINE = MergeTree
ORDER BY (job_id, run, attempt)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_findings (
    run UInt64,
    job_id String,
    kind String,
    ranks Array(Int64),
    hosts Array(String),
    gpus Array(String),
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    confidence Float64,
    cost_gpu_hours Nullable(Float64),
    slowdown Nullable(Float64),
    lost_gpu_hours_per_hour Nullable(Float64),
    restart_pays Nullable(Bool),
    restart_pays_after_s Nullable(Float64),
    summary String,
    evidence Array(String),
    action String,
    attempt Nullable(Int64),
    fault_id Nullable(String),
    finding_id String
) ENGINE = MergeTree
ORDER BY (job_id, run, kind)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_rank_work (
    run UInt64,
    job_id String,
    launch Int64,
    position Int64,
    rank Nullable(Int64),
    host Nullable(String),
    gpu Nullable(String),
    pod Nullable(String),
    slurm_node Nullable(String),
    rack Nullable(String),
    switch Nullable(String),
    nvlink_domain Nullable(String),
    stage Nullable(Int64),
    replica Nullable(Int64),
    tensor_group Nullable(Int64),
    context_group Nullable(Int64),
    expert_group Nullable(Int64),
    data_group Nullable(Int64),
    bucket Int64,
    start Nullable(DateTime64(6, 'UTC')),
    end Nullable(DateTime64(6, 'UTC')),
    work_ratio Nullable(Float64),
    wait_share Nullable(Float64),
    is_blamed Bool
) ENGINE = MergeTree
ORDER BY (job_id, run, launch, position, bucket)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS result_job_metrics (
    run UInt64,
    job_id String,
    attempt Int64,
    metric LowCardinality(String),
    time DateTime64(6, 'UTC'),
    gpus Int64,
    low Float64,
    mean Float64,
    high Float64
) ENGINE = MergeTree
ORDER BY (job_id, run, metric, time)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
