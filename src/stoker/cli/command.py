"""How a command parses its arguments and prints its help.

A command is the function of its name, in the module of its name. That module imports the engine only inside its
functions, because torch takes seconds to import, and neither --help nor a mistyped flag should wait for that.
"""

import re
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperCommand

from stoker.cli.config import drop_overridden
from stoker.cli.flag_names import closest_flag

_PLACEHOLDERS = {"<int": "N", "<float": "X", "<str": "TEXT", "list[str]": "TEXT"}
_MOST_FLAG_COLUMNS = 28


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self._refuse_unknown_flags(ctx, args)
        rest = super().parse_args(ctx, args)
        drop_overridden(ctx)
        return rest

    def _refuse_unknown_flags(self, ctx: Any, args: list[str]) -> None:
        """Typer would suggest flags by their spelling alone, and would read -ngl as -n."""
        flags = {name: option for option in self._options(ctx) for name in (*option.opts, *option.secondary_opts)}
        words = iter(args)
        for word in words:
            name, has_value, _ = word.partition("=")
            if word == "--":
                return
            if name in flags:
                if not flags[name].is_flag and not has_value:
                    next(words, None)
            elif re.fullmatch(r"--?[A-Za-z][\w-]*", name):
                close = closest_flag(name, flags)
                ctx.fail(f"There is no flag {name}." + (f" Did you mean {close}?" if close else ""))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Lists the flags by section as plain text. Typer's boxes would cut off long flags in a narrow terminal."""
        sections: dict[str, list[tuple[str, str]]] = {}
        parameter: Any
        for parameter in self.get_params(ctx):
            is_option = parameter.param_type_name == "option"
            if not parameter.hidden:
                section = parameter.rich_help_panel or ("Options" if is_option else "Arguments")
                name = _usage(parameter, ctx) if is_option else parameter.metavar or parameter.name.upper()
                sections.setdefault(section, []).append((name, _description(parameter)))
        for section, rows in sections.items():
            with formatter.section(section):
                formatter.write_dl(rows, col_max=_MOST_FLAG_COLUMNS)

    def _options(self, ctx: Any) -> list[Any]:
        return [each for each in self.get_params(ctx) if each.param_type_name == "option"]

    def format_usage(self, ctx: Any, formatter: Any) -> None:
        arguments: list[Any] = [each for each in self.params if each.param_type_name == "argument"]
        names = (each.metavar or each.name.upper() for each in arguments)
        formatter.write_usage(ctx.command_path, " ".join(["[OPTIONS]", *names]))


def load_command(name: str) -> Any:
    alone = typer.Typer(add_completion=False, rich_markup_mode=None)
    alone.command(cls=Command)(getattr(import_module(f"stoker.cli.{name}"), name))
    return typer.main.get_command(alone)


def _usage(option: Any, ctx: Any) -> str:
    if option.is_flag:  # of a switch and its opposite, only the one that changes the default
        return ", ".join(option.secondary_opts if option.default is True else sorted(option.opts, key=len))
    kind = option.get_help_record(ctx)[0].rpartition(", ")[2].partition(" ")[2]  # a metavar, or such as <int>
    placeholder = next((word for name, word in _PLACEHOLDERS.items() if kind.startswith(name)), kind.strip("<>"))
    return f"{', '.join(option.opts)} {placeholder}"


def _description(parameter: Any) -> str:
    default = parameter.default
    if default is True:
        return f"Turns this off: {parameter.help}"
    if default is None or default is False or parameter.required:
        return parameter.help or ""
    return f"{parameter.help} Default: {default}."
