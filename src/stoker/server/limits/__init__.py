"""Limits that keep one client from taking the memory, time or connections that others need."""
