"""The ops of a per-layer n-gram embedding."""
