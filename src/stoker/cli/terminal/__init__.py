"""What `stoker run` does in a terminal, with a model that it has loaded or with a running server."""
