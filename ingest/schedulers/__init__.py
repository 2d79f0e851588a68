"""What Slurm and Kubernetes say, read in one way for saved files and for the agent."""
