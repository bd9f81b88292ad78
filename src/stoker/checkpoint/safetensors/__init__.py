"""Reads safetensors checkpoints. Each quantisation scheme has a module here, and `detect.py` picks among them."""

from stoker.checkpoint.safetensors.source import SafetensorsSource

__all__ = ["SafetensorsSource"]
