"""Harnesses that time other engines on the same workloads. Their packages are not among our dependencies."""
