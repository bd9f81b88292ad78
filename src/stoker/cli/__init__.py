"""The `stoker` command: one thin module per subcommand."""

import signal
import sys

from stoker.server.limits.allocator import use_trimmable_heap


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        use_trimmable_heap()  # this starts Python again, so it comes before Typer is imported
    from stoker.cli.app import app

    # unwinding the stack completes reports and traces
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app(prog_name="stoker")  # Typer itself ends quietly on Ctrl-C and on a closed pipe
