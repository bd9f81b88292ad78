"""The blocks that families compose. A block holds weights; everything else reaches it in a `ForwardContext`."""
