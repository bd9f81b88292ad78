"""The speed of decode and prefill, and of the parts that set it."""
