"""The `stoker` command: one thin module per subcommand."""

from stoker.cli.app import main

__all__ = ["main"]
