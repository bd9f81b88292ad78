"""Turns requests into tokens. Everything here runs while the model is served; `core.py` has the loop."""
