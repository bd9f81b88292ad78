"""`stoker launch`: starts a coding agent against a running server."""

import os
import shutil
import signal
from enum import StrEnum
from importlib import import_module
from typing import Annotated

import typer

from stoker.cli.clients.base import DEFAULT_URL
from stoker.cli.clients.discover import discover
from stoker.errors import StokerError


class Client(StrEnum):
    CLAUDE = "claude"
    CODEX = "codex"
    OPENCODE = "opencode"


def launch(
    client: Annotated[
        Client, typer.Argument(case_sensitive=False, help="The coding agent to start: claude, codex or opencode.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS]", help="Passed on to it.", show_default=False)
    ] = None,
    url: Annotated[str, typer.Option(metavar="URL", help="The server's address.")] = DEFAULT_URL,
    api_key: Annotated[
        str | None, typer.Option(envvar="STOKER_API_KEY", help="The server's key. Unset, STOKER_API_KEY.")
    ] = None,
) -> None:
    """Start Claude Code, Codex or opencode against a running server. Their own configuration is left as it is."""
    module = import_module(f"stoker.cli.clients.{client}")
    remedy = f"Install it with `npm install -g {module.PACKAGE}`."
    if not (program := shutil.which(client)):
        raise StokerError(f"There is no `{client}` on the PATH. {remedy}")
    server = discover(url, api_key)
    if server.context_tokens < module.LEAST_CONTEXT_TOKENS:
        typer.echo(
            f"Warning: the context holds {server.context_tokens} tokens, which leaves {client} little or no room "
            f"beside its own prompt. Serve with --max-model-len {module.LEAST_CONTEXT_TOKENS} or more.",
            err=True,
        )
    settings = module.settings(server)
    environment = {name: value for name, value in (os.environ | settings.environment).items() if value is not None}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores SIGPIPE, and the client would inherit that
    try:
        os.execve(program, [program, *settings.arguments, *(arguments or [])], environment)
    except OSError as error:
        raise StokerError(f"Cannot start {program}: {error.strerror}. {remedy}") from error
