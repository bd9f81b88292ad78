"""Statistics of the expert cache and of routing. docs/statistics.md defines every figure."""
