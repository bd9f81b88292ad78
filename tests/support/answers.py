# ruff: noqa: RUF001
"""Writes calls as each family's template does, and reads answers back."""

import json
from itertools import groupby

from stoker.chat.conversation import Call, Tool
from stoker.chat.dialects import DIALECTS
from stoker.chat.parsing.events import ArgumentsDelta, CallBroken, CallCut, CallStart, Reasoning, Text
from stoker.chat.parsing.parser import ParserConfig
from tests.support.models.chat_models import WEATHER

TYPED = {
    "properties": {
        "text": {"type": "string"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "list": {"type": ["array", "string"]},
        "items": {"type": "array"},
        "mode": {"$ref": "#/$defs/mode"},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"mode": {"enum": ["1", "2"]}},
}
READ = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "limit": {"type": "integer"}},
    "required": ["path"],
}
WRITE = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
    "required": ["path", "content"],
}
PATCH = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
SCHEMAS = {"weather": WEATHER, "f": TYPED, "read": READ, "write": WRITE, "patch": PATCH}
TOOLS = {name: Tool(name, parameters=schema) for name, schema in SCHEMAS.items()}


def call_of(name, arguments):
    return Call(name, json.dumps(arguments, ensure_ascii=False))


def call(name, /, **arguments):
    return call_of(name, arguments)


def _raw(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _one(dialect, each):
    name, arguments, values = each.name, each.arguments, each.values.items()
    match dialect:
        case "granite":
            return f'{{"name": "{name}", "arguments": {arguments}}}'
        case "qwen-json":
            return f"<tool_call>\n{_one('granite', each)}\n</tool_call>"
        case "qwen-xml":
            inside = "".join(f"<parameter={key}>\n{_raw(value)}\n</parameter>\n" for key, value in values)
            return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"
        case "gpt-oss":
            return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"
        case "glm-4.5" | "glm-4.7":
            gap = "\n" * (dialect == "glm-4.5")
            pairs = (f"<arg_key>{key}</arg_key>{gap}<arg_value>{_raw(value)}</arg_value>{gap}" for key, value in values)
            return f"<tool_call>{name}{gap}{''.join(pairs)}</tool_call>"
        case "deepseek-v3":
            return f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>"
        case "deepseek-v3.1":
            return f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>"
        case "deepseek-v4":
            tag = '<｜DSML｜parameter name="{}" string="{}">{}</｜DSML｜parameter>'.format
            inside = "\n".join(tag(key, json.dumps(isinstance(value, str)), _raw(value)) for key, value in values)
            return f'<｜DSML｜invoke name="{name}">\n{inside}\n</｜DSML｜invoke>'
        case "kimi":
            return f"<|tool_call_begin|>functions.{name}:0<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
        case "gemma4":
            return f"<|tool_call>call:{name}{_gemma(each.values)}<tool_call|>"


def written(dialect, *calls):
    section = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    (start, end), gap = {
        "granite": (("<|tool_call|>[", "]"), ", "),
        "gpt-oss": (("", ""), "<|end|><|start|>assistant"),
        "deepseek-v3": (section, "\n"),
        "deepseek-v3.1": (section, ""),
        "deepseek-v4": (("<｜DSML｜tool_calls>\n", "\n</｜DSML｜tool_calls>"), "\n"),
        "kimi": (("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"), ""),
    }.get(dialect, (("", ""), "" if dialect in ("glm-4.7", "gemma4") else "\n"))
    return start + gap.join(_one(dialect, each) for each in calls) + end


def parser_for(name, **expected):
    usual = {"tools": TOOLS, "has_thoughts": name != "granite", "is_padded": DIALECTS[name].is_padded}
    return DIALECTS[name].parser(ParserConfig(**usual | expected))


def events_of(dialect, pieces, is_cut=False, **expected):
    """With neighbours of one kind joined, and without the calls' random ids."""
    parser = parser_for(dialect, **expected)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(is_cut)
    joined = []
    for kind, run in groupby(events, type):
        if kind in (Text, Reasoning, ArgumentsDelta):
            joined.append(kind("".join(event.text for event in run)))
        else:
            joined += [CallStart(event.name, "") if kind is CallStart else event for event in run]
    return joined


def read(dialect, pieces, **settings):
    """The prose and how each call ended. It checks that a call's pieces are its arguments, or else are not JSON."""
    events = events_of(dialect, pieces, **settings)
    for at, event in enumerate(events):
        if isinstance(event, CallStart):
            piece, end = events[at + 1 : at + 3]
            if isinstance(end, Call):
                assert (event.name, piece.text) == (end.name, end.arguments)
                assert isinstance(json.loads(piece.text), dict)
            else:
                assert isinstance(end, CallCut | CallBroken) and not is_json(piece.text) and end is events[-1]
    return [event for event in events if not isinstance(event, CallStart | ArgumentsDelta)]


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
