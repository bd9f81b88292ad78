"""Key-value stores for saved context, with a module for each kind."""
