"""The blocks that model families are built from. A block holds weights; all else reaches it in a `ForwardContext`."""
