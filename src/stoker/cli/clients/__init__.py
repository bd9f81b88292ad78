"""The settings that point each coding agent at a Stoker server.

Each module is named after its client's command. It has `PACKAGE`, the client's name on npm; `LEAST_CONTEXT_TOKENS`,
below which the client has next to no room for work; and the function `settings`.
"""
