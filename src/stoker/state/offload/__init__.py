"""Saves prefixes' KV pages and snapshots to RAM and to an outer store, and loads them again. See docs/context.md."""
