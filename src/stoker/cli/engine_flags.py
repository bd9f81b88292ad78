"""The arguments of every command that loads a model: which model, and a flag for each field of `Options`."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from stoker.errors import StokerError
from stoker.options import Options, flag

ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="A hub id, a folder or a .gguf file.", show_default=False)
]
ModelFlag = Annotated[str | None, typer.Option("--model", metavar="MODEL", help="Another way to give MODEL.")]


def pick_model(argument: str | None, flagged: str | None) -> str:
    if argument and flagged:
        raise StokerError(f"There are two models, {argument!r} and --model {flagged!r}. Give one.")
    if model := argument or flagged:
        return model
    raise StokerError("Name a model: a hub id such as ibm-granite/granite-3.1-1b-a400m-instruct, or a folder.")


def typed_path(text: str) -> Path:
    """Parses a path and expands ~, which a shell does not do in quotes or after the = of --flag=~/file."""
    return Path(os.path.expanduser(text))  # noqa: PTH111  (Path.expanduser raises for an unknown user)


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `options` parameter with one flag per field for Typer, and collects them into `Options`."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        options = Options(**{option.name: arguments.pop(option.name) for option in fields(Options)})
        command(options=options, **arguments)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "options"]
    parameters = own + [_parameter(option) for option in fields(Options)]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _parameter(option: Field[Any]) -> inspect.Parameter:
    name = flag(option.name)
    if option.default is True:
        name += "/" + flag(f"no_{option.name}")
    text = option.metadata["help"]
    if "choices" in option.metadata:
        text += f" One of {', '.join(option.metadata['choices'])}."
    kind = str | None if str in get_args(option.type) else option.type  # a size is typed as text, with its unit
    metavar = option.metadata.get("path")
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=option.default,
        annotation=Annotated[kind, typer.Option(name, help=text, metavar=metavar, rich_help_panel="Engine")],
    )
