"""The ops of attention over a latent, compressed or sparsely selected KV cache."""
