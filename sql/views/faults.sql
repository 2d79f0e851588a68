CREATE OR REPLACE VIEW faults (
    fault_id String COMMENT 'The incident. It stays the same as more lines follow',
    host Nullable(String) COMMENT 'The node, as in `nodes`; null when no input names it',
    gpus Array(String) COMMENT 'The GPUs at fault, as in `gpus`',
    kind String COMMENT 'xid, sxid, off_bus, ecc, row_remap, silent, thermal, power, pcie or nvlink',
    code Nullable(Int64) COMMENT 'The Xid or SXid that best explains the rest',
    codes Array(Int64) COMMENT 'Every distinct Xid and SXid of the incident',
    blame String COMMENT 'hardware, application or unknown',
    severity String COMMENT 'critical: take the node out of service. warning: it can run, and needs a look. info: nothing to do on the node',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'Its first sign; null when that has no date',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'Its latest sign, which is not its repair',
    records Int64 COMMENT 'Kernel lines and changes of telemetry that it stands for',
    is_standing Bool COMMENT 'True when it began at an unknown time before start. It then blames no job',
    is_live Bool COMMENT 'True when a collector sent it, and false when it came from a file',
    repaired Nullable(DateTime64(6, 'UTC')) COMMENT 'When the node next came back into service, or the silent GPU was heard again',
    summary String COMMENT 'The fault, in a sentence',
    evidence Array(String) COMMENT 'What it rests on',
    action String COMMENT 'What to do',
    jobs Array(String) COMMENT 'Jobs that have a finding for it',
    attempts_ended Int64 COMMENT 'Attempts that it ended',
    lost_gpu_hours Nullable(Float64) COMMENT 'What those findings cost'
) COMMENT 'One incident of the GPUs or switches of one node, however many lines it printed'
AS SELECT * EXCEPT (run, is_retracted) FROM result_faults FINAL WHERE NOT is_retracted
