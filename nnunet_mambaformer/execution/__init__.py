"""Run tasks in worker processes, on this machine or as Slurm jobs."""
