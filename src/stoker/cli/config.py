"""`--config FILE.toml`: gives any flag its value from a file. A flag on the command line wins over the file."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

import typer

from stoker.cli.flag_names import closest_flag
from stoker.errors import StokerError
from stoker.options import read_text_file

# These commands take --config. Each skips the keys of the others, so `stoker plan` can read the file of a server.
_COMMANDS = "serve", "run", "plan", "bench"
_PATH_PLACEHOLDERS = "FILE", "DIR", "TRACE", "PATH_OR_URL"
# The options in each group set one thing in different ways, so a flag for any of them replaces the file's choice.
_RIVALS = (
    ("moe_cache_auto", "moe_cache_size", "moe_cache_rate"),
    ("gpu_memory", "memory_ratio"),
    ("repeat_penalty", "repetition_penalty"),
)


def load_config(context: typer.Context, name: str | None) -> None:
    """Makes the file's values the defaults of the command that is being parsed."""
    if name is None:
        return
    try:
        table = tomllib.loads(read_text_file("config", name))
    except tomllib.TOMLDecodeError as error:
        raise StokerError(f'{name} is not valid TOML: {error}. A line looks like: gpu-memory = "8GiB"') from None
    own, defaults = _flags_of(context.command), {}
    for key, value in table.items():
        flag = "--" + key.lower().replace("_", "-").lstrip("-")
        if option := own.get(flag):
            if option.name in defaults:
                raise StokerError(f"{name} sets {option.opts[0][2:]} twice, the second time as {key!r}.")
            defaults[option.name] = _as_typed(option, flag, value, name)
        else:
            _refuse_if_unknown(context, key, flag, value, name)
    context.default_map = defaults


def drop_overridden(context: typer.Context) -> None:
    """Drops each value from the file whose setting the command line has made in another way."""
    values, options = context.params, {each.name: each for each in context.command.params}
    sources = {name: source.name for name in values if (source := context.get_parameter_source(name))}
    from_file = {name for name, source in sources.items() if source == "DEFAULT_MAP"}
    for rivals in _RIVALS:
        if any(sources.get(name) == "COMMANDLINE" for name in rivals):
            values.update({name: options[name].default for name in from_file.intersection(rivals)})
    # After a model from the file, the one argument of `stoker run` is the prompt, as it is after --model.
    if "model_flag" in from_file and values.get("prompt", values["model"]) is not None:
        values["model_flag"] = None


def _flags_of(command: Any) -> dict[str, Any]:
    options = [each for each in command.params if each.param_type_name == "option" and each.expose_value]
    return {flag: option for option in options for flag in (*option.opts, *option.secondary_opts)}


def _refuse_if_unknown(context: Any, key: str, flag: str, value: Any, name: str) -> None:
    group = context.find_root().command
    known = {each for command in _COMMANDS for each in _flags_of(group.resolve_command(context, [command])[1])}
    if flag in known:
        return
    if isinstance(value, dict) and not closest_flag(flag, known):
        raise StokerError(f"{name} has a section [{key}], but its keys belong at the top of the file, in no section.")
    close = closest_flag(flag, known)
    hint = f"Did you mean {close[2:]!r}?" if close else f"The keys are the flags in `{context.command_path} --help`."
    raise StokerError(f"{name} has an unknown key, {key!r}. {hint}")


def _as_typed(option: Any, flag: str, value: Any, name: str) -> Any:
    """Returns the value as it would be typed after its flag, so that the same code parses and checks both."""
    if option.is_flag:
        if not isinstance(value, bool):
            raise StokerError(f"In {name}, {flag[2:]} must be true or false, with no quotes, not {value!r}.")
        return value != (flag in option.secondary_opts)
    if isinstance(value, dict):
        return json.dumps(value, default=str)
    if isinstance(value, list) and not option.multiple and option.metavar != "N,...":
        raise StokerError(f"In {name}, {flag[2:]} takes one value, not a list.")
    words = [str(each) for each in (value if isinstance(value, list) else [value])]
    if option.multiple:
        return words
    text = ",".join(words)
    beside = Path(name).expanduser().parent / os.path.expanduser(text)  # noqa: PTH111  (it raises for no user)
    is_path = option.metavar in _PATH_PLACEHOLDERS and text.strip() and ":" not in text
    # A service's working folder is arbitrary, so a relative path starts from the file's own folder.
    return str(beside) if is_path or (option.metavar == "MODEL" and text and os.path.exists(beside)) else text  # noqa: PTH110
