-- Analyst: what does a useful GPU-hour cost with each provider? A ratio of sums. Hours with no
-- evidence are left out of it and shown beside it.
SELECT provider, gpu_model,
       sum(cost) / nullIf(sum(priced_gpu_hours), 0) AS cost_per_hour,
       sum(cost - unknown_cost) / nullIf(sum(priced_productive_gpu_hours), 0) AS cost_per_useful_hour,
       sum(unknown_gpu_hours) / sum(gpu_hours) AS unknown_share
FROM fleet_daily
GROUP BY provider, gpu_model
ORDER BY provider, gpu_model
