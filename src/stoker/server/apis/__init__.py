"""The routes of each API, with their request fields and their replies."""
