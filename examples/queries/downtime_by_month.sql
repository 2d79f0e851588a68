-- Analyst: are we owed credit? Hours out of service for each node and UTC month, to set against
-- the contract. Overlapping outages count once.
WITH toFloat64(start) AS from_s,
     from_s + down_s AS to_s,
     toStartOfMonth(start) AS first_month,
     dateDiff('month', first_month, toDate(toDateTime(to_s, 'UTC'))) AS later_months,
     toFloat64(toDateTime(month, 'UTC')) AS month_from_s,
     toFloat64(toDateTime(addMonths(month, 1), 'UTC')) AS month_to_s
SELECT host, addMonths(first_month, arrayJoin(range(later_months + 1))) AS month,
       intervalLengthSum(greatest(from_s, month_from_s), least(to_s, month_to_s)) / 3600 AS down_hours,
       1 - down_hours * 3600 / (month_to_s - month_from_s) AS availability
FROM node_outages
GROUP BY host, month
HAVING down_hours > 0
ORDER BY host, month
