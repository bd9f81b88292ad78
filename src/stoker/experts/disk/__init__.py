"""Experts that do not fit in RAM, and are read from the checkpoint while it is served."""
