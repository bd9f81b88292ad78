"""Tensor parallelism, with a process for each rank.

Rank 0, the leader, is the user's own process, and it alone schedules and samples. The followers run the steps that it
sends them.
"""
