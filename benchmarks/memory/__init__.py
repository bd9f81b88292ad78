"""Peak memory, loading, and running with less RAM than the experts need."""
