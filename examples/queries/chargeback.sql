-- Analyst: whom do I charge, and will it match the invoice? By team and UTC month.
SELECT toStartOfMonth(day) AS month, team,
       sum(gpu_hours) AS allocated_gpu_hours,
       sum(cost) AS charge,
       round(abs(sum(gpu_hours - priced_gpu_hours)), 3) AS unpriced_gpu_hours,
       sum(idle_gpu_hours + stall_gpu_hours) AS unused_gpu_hours,
       1 - sum(unknown_gpu_hours) / sum(gpu_hours) AS coverage
FROM fleet_daily
GROUP BY month, team
ORDER BY month, team
