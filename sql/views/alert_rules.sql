CREATE OR REPLACE VIEW alert_rules (
    alertname String COMMENT 'The rule',
    severity String COMMENT 'critical, warning or info',
    is_builtin Bool COMMENT 'False for a rule written as SQL in the settings',
    error Nullable(String) COMMENT 'Why its last evaluation failed'
) COMMENT 'One rule that the service runs'
AS SELECT rule.1 AS alertname, rule.2 AS severity, rule.3 AS is_builtin, rule.4 AS error
FROM analysis_state FINAL
ARRAY JOIN JSONExtract(value, 'Array(Tuple(String, String, Bool, Nullable(String)))') AS rule
WHERE name = 'alert_rules'
