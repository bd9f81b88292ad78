"""What sequences keep between steps: pages and slots on the device, and who holds which on the host."""
