"""Structured output: a request's constraints are written as a grammar, vetted in a child process, and compiled."""
