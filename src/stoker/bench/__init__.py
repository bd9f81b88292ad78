"""`stoker bench`, which times the real engine, and `stoker doctor`, which checks the machine without a model."""
