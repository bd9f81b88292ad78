"""Structured output: a request's demands are written as a grammar, vetted in a child process, and compiled."""
