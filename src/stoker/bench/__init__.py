"""Measuring an engine through its real scheduler and sampler."""
