"""The HTTP server. Each API in `apis/` translates to and from a `Generation`, which alone drives the engine."""
