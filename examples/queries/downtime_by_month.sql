-- Analyst: are we owed credit? Hours out of service for each node and UTC month, to set against
-- the contract. Overlapping outages count once.
SELECT host, month, down_hours, availability
FROM downtime_monthly
ORDER BY host, month
