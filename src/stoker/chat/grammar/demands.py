"""What a request demands of its answer's form, and the grammar that enforces it."""

from dataclasses import dataclass, field
from typing import Literal

from llguidance import LLTokenizer

from stoker.chat.conversation import Json, Tool
from stoker.chat.dialects.base import Dialect, Setting
from stoker.chat.grammar.gbnf import is_gbnf
from stoker.chat.grammar.lark import Lark, is_enforceable
from stoker.errors import StokerError


@dataclass(frozen=True)
class Demands:
    """What a request asks of the answer's form."""

    tool_choice: Literal["auto", "none", "required"] = "auto"
    only_tool: str | None = None
    parallel_calls: bool = True
    # The answer's text matches one of these:
    json_schema: Json | None = None
    regex: str | None = None
    grammar: str | None = None  # in GBNF or Lark
    allowed_tools: frozenset[str] | None = None  # None allows all that are declared
    format_field: str = "The format"  # the name under which the request gave it

    @property
    def has_format(self) -> bool:
        return (self.json_schema, self.regex, self.grammar) != (None, None, None)

    def allows(self, name: str) -> bool:
        """Whether the answer may call the tool with this name."""
        is_listed = self.allowed_tools is None or name in self.allowed_tools
        return self.tool_choice != "none" and self.only_tool in (None, name) and is_listed


@dataclass(frozen=True)
class Recipe:
    """All that a grammar is written from. With no dialect, the whole answer is the format's text."""

    demands: Demands
    dialect: Dialect | None = None
    setting: Setting = field(default_factory=Setting)

    @property
    def tools(self) -> list[Tool]:
        """Those that the answer may call."""
        return [tool for tool in self.setting.tools.values() if self.demands.allows(tool.name)]

    @property
    def blamed_field(self) -> str:
        """The request's field to name if this fails after the earlier stages have passed."""
        return "tools" if self.tools else self.demands.format_field

    def stages(self) -> list["Recipe"]:
        """What to vet, in order. A format is first tried alone, where no reasoning comes before its first token."""
        is_framed = self.dialect is not None and self.demands.has_format
        return [Recipe(self.demands), self] if is_framed else [self]

    def write(self, vocabulary: LLTokenizer) -> str:
        """The grammar in Lark. This hands the client's text to llguidance, so it must run in the sandbox."""
        demands, dialect, lark = self.demands, self.dialect, Lark(vocabulary)
        if dialect is None:
            is_lark = demands.grammar is not None and not is_gbnf(demands.grammar)
            return str(demands.grammar) if is_lark else lark.grammar(_answer(demands, lark) or "")
        is_forced = demands.tool_choice == "required"
        answer = None if is_forced else _answer(demands, lark)
        tools = [tool if tool.strict or is_enforceable(tool.parameters) else Tool(tool.name) for tool in self.tools]
        calls = dialect.calls(lark, tools, demands.parallel_calls) if tools else None
        may_chat = not (demands.has_format or is_forced)
        return lark.grammar(dialect.grammar(lark, self.setting, answer, calls, may_chat))


def recipe_for(demands: Demands, dialect: Dialect, setting: Setting) -> Recipe | None:
    """None if the answer is free."""
    recipe = Recipe(demands, dialect, setting)
    tools, is_forced = recipe.tools, demands.tool_choice == "required"
    if (is_forced and not tools) or not (demands.allowed_tools or set()) <= setting.tools.keys():
        raise StokerError("tool_choice asks for a function that is not among the tools.")
    is_narrowed = 0 < len(tools) < len(setting.tools)
    return recipe if demands.has_format or is_forced or is_narrowed or any(tool.strict for tool in tools) else None


def _answer(demands: Demands, lark: Lark) -> str | None:
    if demands.json_schema is not None:
        return lark.json(demands.json_schema)
    if demands.regex is not None:
        return lark.regex(demands.regex)
    return None if demands.grammar is None else lark.nested(demands.grammar)
