-- Analyst: who is more reliable? GPU-hours for each unplanned interruption, with a 95% interval
-- (Byar's approximation for a Poisson count). With no interruption there is only a lower bound.
WITH sum(interruptions) AS n,
     if(n = 0, 0, n * pow(1 - 1 / (9 * n) - 1.96 / (3 * sqrt(n)), 3)) AS fewest,
     (n + 1) * pow(1 - 1 / (9 * (n + 1)) + 1.96 / (3 * sqrt(n + 1)), 3) AS most
SELECT provider, n AS interrupted,
       sum(gpu_hours) / nullIf(n, 0) AS gpu_hours_per_interruption,
       sum(gpu_hours) / most AS at_least,
       sum(gpu_hours) / nullIf(fewest, 0) AS at_most
FROM fleet_daily
GROUP BY provider
ORDER BY provider
