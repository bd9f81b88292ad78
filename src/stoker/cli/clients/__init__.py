"""What each coding agent must be told to use a server.

A module is named after its client's command. It has `PACKAGE`, the client's name on npm; `LEAST_CONTEXT_TOKENS`,
below which the client has next to no room for work; and `settings`.
"""
