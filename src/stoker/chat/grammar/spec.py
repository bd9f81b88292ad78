"""A request's constraints on the form of its answer, and the grammar that enforces them."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from llguidance import LLTokenizer

from stoker.chat.conversation import Json, Tool
from stoker.chat.dialects.base import Dialect, PromptState
from stoker.chat.grammar.gbnf import is_gbnf
from stoker.chat.grammar.lark import LarkWriter, is_enforceable, whole_grammar
from stoker.errors import StokerError


@dataclass(frozen=True)
class AnswerConstraints:
    """Which tools an answer may or must call, and which format its text must have."""

    tool_choice: Literal["auto", "none", "required"] = "auto"
    only_tool: str | None = None  # the name of the one tool that may be called
    parallel_calls: bool = True
    # The format is at most one of the next three.
    json_schema: Json | None = None
    regex: str | None = None
    grammar: str | None = None  # in GBNF or Lark
    allowed_tools: frozenset[str] | None = None  # None allows every declared tool
    format_field: str = "The format"  # the request's field that gave the format, for error messages

    @property
    def has_format(self) -> bool:
        return (self.json_schema, self.regex, self.grammar) != (None, None, None)

    def allows(self, name: str) -> bool:
        """Whether the answer may call the tool with this name."""
        is_listed = self.allowed_tools is None or name in self.allowed_tools
        return self.tool_choice != "none" and self.only_tool in (None, name) and is_listed


@dataclass(frozen=True)
class GrammarSpec:
    """All the inputs from which a grammar is written. With no dialect, the format applies to the whole answer."""

    constraints: AnswerConstraints
    dialect: Dialect | None = None
    prompt_state: PromptState = field(default_factory=PromptState)

    @property
    def tools(self) -> list[Tool]:
        """The tools that the answer may call."""
        return [tool for tool in self.prompt_state.tools.values() if self.constraints.allows(tool.name)]

    @property
    def blamed_field(self) -> str:
        """The request's field to name if this spec fails vetting after the earlier stages have passed."""
        return "tools" if self.tools else self.constraints.format_field

    def stages(self) -> list["GrammarSpec"]:
        """Returns the specs to vet, in order. A format is first vetted alone, with no reasoning before its text."""
        is_framed = self.dialect is not None and self.constraints.has_format
        return [GrammarSpec(self.constraints), self] if is_framed else [self]

    def without_schemas(self, names: Collection[str]) -> "GrammarSpec":
        """Returns a copy in which the named tools take any arguments."""
        tools = {name: Tool(name) if name in names else tool for name, tool in self.prompt_state.tools.items()}
        return replace(self, prompt_state=replace(self.prompt_state, tools=tools))

    def write(self, vocabulary: LLTokenizer) -> str:
        """Writes the grammar in Lark. This hands the client's text to llguidance, so it must run in the sandbox."""
        constraints, dialect, lark = self.constraints, self.dialect, LarkWriter(vocabulary)
        if dialect is None:
            if constraints.grammar is not None and not is_gbnf(constraints.grammar):
                return whole_grammar(constraints.grammar)
            return lark.grammar(_answer(constraints, lark) or "")
        is_forced = constraints.tool_choice == "required"
        answer = None if is_forced else _answer(constraints, lark)
        tools = [tool if tool.strict or is_enforceable(tool.parameters) else Tool(tool.name) for tool in self.tools]
        calls = dialect.calls(lark, tools, constraints.parallel_calls) if tools else None
        may_chat = not (constraints.has_format or is_forced)
        return lark.grammar(dialect.grammar(lark, self.prompt_state, answer, calls, may_chat))


def grammar_spec_for(constraints: AnswerConstraints, dialect: Dialect, prompt_state: PromptState) -> GrammarSpec | None:
    """Returns the spec of the grammar that the constraints need, or None if they need no grammar."""
    grammar_spec = GrammarSpec(constraints, dialect, prompt_state)
    tools, is_forced = grammar_spec.tools, constraints.tool_choice == "required"
    if (is_forced and not tools) or not (constraints.allowed_tools or set()) <= prompt_state.tools.keys():
        raise StokerError("tool_choice asks for a function that is not among the tools.")
    is_narrowed = 0 < len(tools) < len(prompt_state.tools)
    return (
        grammar_spec
        if constraints.has_format or is_forced or is_narrowed or any(tool.strict for tool in tools)
        else None
    )


def _answer(constraints: AnswerConstraints, lark: LarkWriter) -> str | None:
    if constraints.json_schema is not None:
        return lark.json(constraints.json_schema)
    if constraints.regex is not None:
        return lark.regex(constraints.regex)
    return None if constraints.grammar is None else lark.nested(constraints.grammar)
