"""Decides what goes on the GPU, in RAM and on disk. It is arithmetic over sizes, and allocates nothing."""
