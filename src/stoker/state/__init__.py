"""What sequences keep between steps: KV pages on the device, and who holds which on the host."""
