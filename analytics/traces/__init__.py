"""What profiler traces, dumps, NCCL's own reports and port counters say of a job."""
