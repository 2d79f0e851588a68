CREATE OR REPLACE VIEW alert_silences (
    silence_id String COMMENT 'What `flopledger alerts silence --expire` takes',
    alertname Nullable(String) COMMENT 'The rule that it matches; null for any',
    cluster Nullable(String) COMMENT 'The cluster that it matches; null for any',
    team Nullable(String) COMMENT 'The team that it matches; null for any',
    job_id Nullable(String) COMMENT 'The job that it matches; null for any',
    host Nullable(String) COMMENT 'The node that it matches; null for any',
    start DateTime64(6, 'UTC') COMMENT 'When it was made',
    end DateTime64(6, 'UTC') COMMENT 'When it expires',
    author String COMMENT 'Who made it',
    reason String COMMENT 'Why',
    is_active Bool COMMENT 'True until it expires'
) COMMENT 'One silence'
AS SELECT * EXCEPT written, toBool(end > now64(6)) AS is_active FROM silences FINAL
