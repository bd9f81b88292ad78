"""Decides what each step runs, and which pages and rows it has. Nothing here touches the device."""
