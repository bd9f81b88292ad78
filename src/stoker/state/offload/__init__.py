"""Context that the device has no room for, kept in RAM and in a store. docs/context.md describes it."""
