"""Reads GGUF files, which hold the config, the tokenizer and the tensors under llama.cpp's names."""
