"""The ops of a residual stream that is several side by side."""
