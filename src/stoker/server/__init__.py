"""The HTTP server. Each API is one module that translates to and from `bridge`, which alone drives the engine."""
