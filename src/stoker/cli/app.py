"""Lists the commands, and gives them all the same log and the same way to fail."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Annotated

import typer

from stoker.cli.bench import bench
from stoker.cli.plan import plan
from stoker.cli.run import run
from stoker.cli.serve import serve
from stoker.errors import EngineError, StokerError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run, serve, plan, bench):
    app.command()(command)


def main() -> None:
    app(prog_name="stoker")  # Typer itself ends quietly on Ctrl-C and on a closed pipe


def _print_version(asked: bool) -> None:
    if asked:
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
    """Sends the engine's log to standard error, and turns a user's mistake into one message there."""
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
