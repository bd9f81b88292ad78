"""From a hub id, a folder, a GGUF file or a bare config to a config and named tensors."""
