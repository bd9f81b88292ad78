"""Lists the commands, and gives them all the same logging and error reporting."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from stoker.cli.command import load_command
from stoker.errors import EngineError, StokerError

# Each command is the function of this name, in the module of this name.
_COMMANDS = {
    "run": "Answer a prompt, or chat in the terminal.",
    "serve": "Run the HTTP server.",
    "launch": "Start Claude Code, Codex or opencode against a running server.",
    "plan": "Show what would go where in memory, and the expected speed.",
    "bench": "Measure decode and prefill speed.",
    "simulate": "Show a routing trace's miss rates by cache policy and size.",
    "tune": "Find the fastest tiles for the expert kernels on this device.",
    "doctor": "Check this machine, and say what holds speed back.",
}


class _LazyCommands(TyperGroup):
    """Imports a command and builds its flags only once it is chosen."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (name := args[0]) in _COMMANDS:
            self.commands[name] = load_command(name)
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_LazyCommands,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for name, summary in _COMMANDS.items():
    app.command(name, short_help=summary)(lambda: None)  # a placeholder, so that --help can list it


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"stoker {version('stoker')}")
        raise typer.Exit


@app.callback()
def _around_command(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run mixture-of-experts models that do not fit in GPU memory."""
    context.with_resource(_reporting())


@contextmanager
def _reporting() -> Iterator[None]:
    """Sends the engine's log to standard error, and prints a user's mistake there as one message."""
    log, handler = logging.getLogger("stoker"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    except (StokerError, EngineError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error
    finally:
        log.removeHandler(handler)
