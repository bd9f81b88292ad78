"""The ops of attention that is latent, compressed or sparse. A line is one vector in a KV page."""
