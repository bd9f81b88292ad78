"""OpenAI Responses: the tools that a request declares, and its choice among them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from stoker.chat.conversation import Json, Tool
from stoker.chat.grammar.spec import AnswerConstraints
from stoker.chat.size import MAX_NAME_CHARACTERS, MAX_TOOLS, check_limit
from stoker.server.body import Fields, Items, at_most

_CLIENT_TYPES = ("function", "custom")  # hosted tools are skipped and not refused, since Codex always lists some


def full_name(namespace: str, name: str) -> str:
    """Returns the name by which the model knows a tool in a namespace."""
    return f"{namespace}__{name}" if namespace else name


class InputFormat(Fields):
    """The format of a custom tool's input. Its grammar is shown to the model, but not enforced."""

    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class ResponsesTool(Fields):
    type: str
    name: str = Field("", max_length=MAX_NAME_CHARACTERS)  # a namespace's name is repeated in each of its tools
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    output_schema: Json = Field(default_factory=dict)
    strict: bool = False
    format: InputFormat = InputFormat()  # of a custom tool
    tools: Annotated[Items["ResponsesTool"], at_most(MAX_TOOLS)] = Field(default_factory=list)  # of a namespace

    @model_validator(mode="after")
    def _has_name(self) -> Self:
        if self.type in _CLIENT_TYPES and not self.name:
            raise ValueError(f"A {self.type} tool needs a name, beside its type")
        return self

    def tool(self, namespace: str) -> Tool:
        """Converts the tool. Open models know only functions, so a custom tool becomes one with a string `input`."""
        notes, parameters = [self.description], self.parameters
        if self.type == "custom":
            parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
        if self.format.definition:
            notes.append(f"The input must match this {self.format.syntax} grammar:\n{self.format.definition}")
        if self.output_schema:
            notes.append(f"The result has this JSON schema: {json.dumps(self.output_schema, ensure_ascii=False)}")
        return Tool(full_name(namespace, self.name), "\n\n".join(filter(None, notes)), parameters, self.strict)


def callable_tools(tools: Iterable[ResponsesTool]) -> Iterator[tuple[str, ResponsesTool]]:
    """Yields the function and custom tools among `tools`, each with its namespace's name."""
    for tool in tools:
        namespace, members = (tool.name, tool.tools) if tool.type == "namespace" else ("", [tool])
        yield from ((namespace, member) for member in members if member.type in _CLIENT_TYPES)


def template_tools(declared: Iterable[ResponsesTool]) -> Iterator[Tool]:
    """Yields the tools as the model sees them. A namespace's description goes with its first tool."""
    for outer in declared:
        for index, (namespace, member) in enumerate(callable_tools([outer])):
            tool = member.tool(namespace)
            if namespace and outer.description and index == 0:
                about = f"About all tools named {full_name(namespace, '*')}: {outer.description}"
                tool = replace(tool, description=f"{tool.description}\n\n{about}".lstrip())
            yield tool


class NamedTool(Fields):
    type: str
    name: str = ""
    namespace: str = ""

    def full_names(self, functions: Sequence[tuple[str, ResponsesTool]]) -> list[str]:
        """Returns the names of the tools that this one selects. A nested tool may be named without its namespace."""
        if self.type == "namespace":
            return [full_name(namespace, tool.name) for namespace, tool in functions if namespace == self.name]
        if self.type not in _CLIENT_TYPES:
            return []
        namespaces = [namespace for namespace, tool in functions if tool.name == self.name]
        return [full_name(self.namespace or min(namespaces, default=""), self.name)]


class ToolChoice(NamedTool):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"  # of `allowed_tools`
    tools: Annotated[Items[NamedTool], at_most(MAX_TOOLS)] = Field(default_factory=list)

    def echo(self) -> str | Json:
        """Returns `tool_choice` in the form in which a response repeats it."""
        return self.type if self.type in ("none", "auto", "required") else self.model_dump(exclude_unset=True)

    def constraints(self, functions: Sequence[tuple[str, ResponsesTool]], parallel_calls: bool) -> AnswerConstraints:
        if self.type == "function" or self.type == "custom":
            return AnswerConstraints("required", self.full_names(functions)[0], False)
        if self.type == "allowed_tools":
            check_limit("The number of tools", len(functions), MAX_TOOLS)  # each choice is looked up among them
            names = frozenset(name for tool in self.tools for name in tool.full_names(functions))
            return AnswerConstraints(self.mode, None, parallel_calls, allowed_tools=names)
        return AnswerConstraints(self.type, None, parallel_calls)
