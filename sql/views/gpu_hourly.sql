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
AS SELECT * FROM gpu_rollups FINAL
