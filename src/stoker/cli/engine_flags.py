"""The arguments of every command that loads a model: which model, and a flag for each field of `Options`."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from stoker.cli.config import load_config
from stoker.errors import StokerError
from stoker.options import flag

ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="A hub id, a folder or a .gguf file.", show_default=False)
]
ModelFlag = Annotated[str | None, typer.Option("--model", metavar="MODEL", help="Another way to give MODEL.")]
_ConfigFlag = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="A TOML file that holds any of these flags under its own name. Flags win over it.",
        callback=load_config,
        is_eager=True,
        expose_value=False,
    ),
]
_PLACEHOLDERS = {"choices": "NAME", "tokens": "N", "size": "SIZE", "share": "SHARE", "factor": "FACTOR"}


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
    """Gives a command --config, and a flag for each field of each of its parameters that is a dataclass.

    Typer sees the flags, and the command gets the dataclasses, such as `Options`, with their values checked.
    """
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in declared.items() if is_dataclass(each.annotation)}

    @functools.wraps(command)
    def wrapper(config: None = None, **arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{option.name: arguments.pop(option.name) for option in fields(group)})
        command(**arguments)

    parameters = [parameter for name, parameter in declared.items() if name not in groups]
    parameters.append(inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_ConfigFlag))
    for group in reversed(groups.values()):  # `Options` is the first parameter, and its long section comes last
        parameters += [_parameter(option, group.HELP_SECTION) for option in fields(group)]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _parameter(option: Field[Any], section: str) -> inspect.Parameter:
    name, rules = flag(option.name), option.metadata
    section = rules.get("section", section)
    if isinstance(option.default, bool):  # the opposite flag also overrides a config file
        name += "/" + flag(f"no_{option.name}")
    text = rules["help"]
    if isinstance(rules.get("choices"), tuple):
        text += f" One of {', '.join(rules['choices'])}."
    is_text = str in get_args(option.type) or "tokens" in rules  # a size is typed as text, with its unit
    metavar = next((word for rule, word in _PLACEHOLDERS.items() if rule in rules), None)
    metavar = rules.get("path") or rules.get("placeholder") or metavar
    declaration = typer.Option(name, *rules.get("aliases", ()), help=text, metavar=metavar, rich_help_panel=section)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=option.default,
        annotation=Annotated[str | None if is_text else option.type, declaration],
    )
