"""GGUF: config, tokenizer and tensors in one file, under llama.cpp's names."""
