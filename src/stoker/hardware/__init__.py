"""This machine: its device, streams, pinned memory and cores. The only package that names a vendor."""
