"""From a hub id, a folder or a bare config to a config and named tensors."""
