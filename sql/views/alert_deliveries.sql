CREATE OR REPLACE VIEW alert_deliveries (
    alert_id String COMMENT 'The incident, as in `alerts`',
    revision Int64 COMMENT 'Its revision, from 1. A receiver gets them in this order',
    receiver String COMMENT 'The name of the receiver in the settings',
    kind String COMMENT 'opened, updated or resolved',
    queued DateTime64(6, 'UTC') COMMENT 'When it entered the outbox',
    status String COMMENT 'pending, retrying, delivered or failed',
    tries Int64 COMMENT 'Times that it was sent',
    last_try Nullable(DateTime64(6, 'UTC')) COMMENT 'When it was last sent, or given up',
    error Nullable(String) COMMENT 'Why it is not delivered, with no address or key'
) COMMENT 'One notification to one receiver'
AS SELECT
    n.alert_id AS alert_id, n.revision AS revision, n.receiver AS receiver, n.says AS kind,
    n.queued AS queued, ifNull(nullIf(toString(o.status), ''), 'pending') AS status,
    ifNull(o.tries, 0) AS tries, if(o.receiver != '', o.updated, NULL) AS last_try, o.error AS error
FROM (
    SELECT alert_id, revision, arrayJoin(notify) AS receiver, says, updated AS queued
    FROM incidents FINAL
) AS n
LEFT JOIN (SELECT * FROM delivery_outcomes FINAL) AS o
ON n.alert_id = o.alert_id AND n.revision = o.revision AND n.receiver = o.receiver
