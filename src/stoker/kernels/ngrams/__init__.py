"""The ops of a per-layer embedding of n-grams."""
