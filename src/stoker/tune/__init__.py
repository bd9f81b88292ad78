"""The search for the expert kernels' fastest tiles. docs/tuning.md describes it."""
