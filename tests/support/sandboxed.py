"""Schemas for the tests of grammars, and functions for the sandbox, which must be cheap for it to import."""

import os
import sys
import time
from importlib import import_module
from pathlib import Path

from stoker.chat.conversation import Tool
from stoker.chat.grammar import sandbox


def chain_of_references(length):
    def link(number):
        return {"type": "object", "properties": {"a": {"$ref": f"#/$defs/{number}"}}}

    return link(0) | {"$defs": {str(n): link(n + 1) for n in range(length)} | {str(length): {"type": "null"}}}


def mcp_tool(number):
    """Shaped like those of Notion's server, which repeats all of its definitions in each tool."""
    children = {"type": "array", "items": {"$ref": "#/$defs/block"}}
    block = {"type": "object", "properties": {"text": {"type": "string"}, "children": children}, "required": ["text"]}
    unused = {"type": "object", "description": "A parent. " * 100}
    properties = {
        f"page_{number}": {"type": "string", "description": "The page's id."},
        "sort": {"anyOf": [{"enum": ["ascending", "descending"]}, {"type": "null"}]},
        "page_size": {"type": "integer", "minimum": 1, "maximum": 100},
        "archived": {"type": "boolean"},
        "filter": {"type": "object", "additionalProperties": True},
        "children": children,
    }
    schema = {"type": "object", "properties": properties, "$defs": {"block": block, "parent": unused}}
    return Tool(f"mcp__notes__tool_{number}", parameters=schema)


def spin(_):
    while True:
        pass


def allocate(_):
    return len(bytearray(sandbox.MEMORY_BYTES + (64 << 20)))


def pause(_, seconds):
    time.sleep(seconds)
    return "awake"


def packages(_):
    import_module("stoker.chat.grammar.compiler")
    return {name.partition(".")[0] for name in sys.modules}


def hang(first_pid, path):
    Path(path).write_text(f"{first_pid} {os.getppid()} {os.getpid()}\n")
    time.sleep(600)


def hang_in_a_sandbox(path):
    sandbox.Sandbox(lambda: sandbox.pack(os.getpid)).run(sandbox.pack(hang, path), 60)


def spin_in_one_step(shared):
    with sandbox.step_limit():
        spin(shared)
