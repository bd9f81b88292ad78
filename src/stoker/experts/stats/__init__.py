"""Statistics of the expert cache and of routing. docs/expert-cache.md defines every figure."""
