"""Safetensors: a table of tensors, and a module for each way in which matrices are quantised there."""

from stoker.checkpoint.safetensors.source import SafetensorsSource

__all__ = ["SafetensorsSource"]
