"""Turns a model's answer into reasoning, text and tool calls, while the answer is still being written.

Models often get their markup slightly wrong, which this package calls a slip, and they also quote markup in prose.
docs/prompts.md states how each case is read. "Prose" means reasoning or text, as opposed to markup and calls.
"""
