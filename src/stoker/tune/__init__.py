"""`stoker tune`: searches for the expert kernels' fastest tiles. docs/architecture.md describes the method."""
