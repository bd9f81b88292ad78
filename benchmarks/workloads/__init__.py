"""The benchmarks' inputs: model configs, routing traces and GGUF files."""
