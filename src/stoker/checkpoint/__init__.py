"""Reads a config and named tensors from a hub id, a folder or a GGUF file, or makes random ones for a bare config."""
