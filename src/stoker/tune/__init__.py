"""`stoker tune`: searches for the expert kernels' fastest tiles. docs/tuning.md describes the method."""
