"""Tensor parallelism: a process for each rank. Rank 0 is the user's own, and alone schedules and samples."""
