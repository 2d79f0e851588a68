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
WHERE s.slice != '' AND s.stream IN (SELECT stream FROM streams)
