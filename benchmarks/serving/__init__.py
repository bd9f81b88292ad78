"""Benchmarks of the HTTP server: the soak, growth with the size of a job, and overhead on a long conversation."""
