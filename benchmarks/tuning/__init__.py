"""What `stoker tune` gains, and the tables that Stoker ships."""
