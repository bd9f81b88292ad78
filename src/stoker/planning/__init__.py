"""Decides what goes on the GPU, in RAM and on disk. Planning is arithmetic over sizes, and allocates nothing."""
