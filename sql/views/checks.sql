CREATE OR REPLACE VIEW checks (
    check_id String COMMENT 'The run',
    tool String COMMENT 'nccl_tests or dcgm_diag',
    test String COMMENT 'The collective, or the tests of the diagnostic',
    hosts Array(String) COMMENT 'The nodes that took part, as in `nodes`',
    time Nullable(DateTime64(6, 'UTC')) COMMENT 'When it ran, if its output or its path says',
    verdict String COMMENT 'passed, warned, failed, slow, or incomplete when it shows nothing about the hardware',
    bus_gb_per_s Nullable(Float64) COMMENT 'Bus bandwidth at the largest message size',
    of_peers Nullable(Float64) COMMENT 'Its speed over the median of like runs on other nodes; null with too few',
    of_history Nullable(Float64) COMMENT 'Its speed over that of like runs on the same nodes; null with none',
    detail Nullable(String) COMMENT 'Why it did not pass',
    path String COMMENT 'The file that holds it'
) COMMENT 'One run of an active health check'
AS SELECT * EXCEPT (run, is_retracted) FROM result_checks FINAL WHERE NOT is_retracted
