"""Where experts are kept, which of them the GPU caches, and the order in which a layer runs them."""
