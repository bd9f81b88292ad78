"""Stoker's benchmarks. Run `python -m benchmarks` in a clone to list them; docs/benchmarks.md explains each."""
