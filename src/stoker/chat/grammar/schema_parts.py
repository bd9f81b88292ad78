"""Checks that a client's JSON schema has finite values, and splits it into the parts that vetting tries out alone.

The schema has not been validated yet, so a keyword of the wrong type is passed over. llguidance reports it later.
"""

from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

from stoker.chat.conversation import Json
from stoker.chat.grammar.lark import json_rule
from stoker.chat.grammar.parts import Part, regex_parts, rules_that_end
from stoker.chat.tool_schema import definitions_for, properties, resolve
from stoker.errors import StokerError

_COMBINATORS = ("anyOf", "oneOf", "allOf")
_COSTLY_KEYWORDS = {"pattern", "patternProperties", "multipleOf"}  # each becomes a regex of unbounded cost
_MAX_CHEAP_CHOICES = 64  # of the properties and alternatives that the parser must follow at once


def schema_parts(root: Json) -> list[Part]:
    """Returns the subschemas that may be costly. Raises if the root leads to a subschema with no finite value."""
    schemas = _reachable(root)
    _check_finite(schemas, root)
    parts: list[Part] = []
    for schema in schemas:
        pattern = schema.get("pattern")
        if isinstance(pattern, str):
            parts += regex_parts(pattern)
        if choices := _choices_if_costly(schema, root):
            parts.append(Part(choices + len(str(pattern or "")), partial(_grammar, schema, root)))
    return parts


def _reachable(root: Json) -> list[Json]:
    schemas, seen = [root], {id(root)}
    for schema in schemas:  # the list grows as the loop runs
        members = (*properties(schema).values(), *_members(schema, "patternProperties", "prefixItems"))
        for inner in (*_same_value(schema, root), *members, schema.get("items"), schema.get("additionalProperties")):
            if isinstance(inner, dict) and id(inner) not in seen:
                seen.add(id(inner))
                schemas.append(inner)
    return schemas


def _check_finite(schemas: list[Json], root: Json) -> None:
    """An answer that entered a subschema which always contains itself could never end, and llguidance allows that."""
    references = {schema["$ref"] for schema in schemas if isinstance(schema.get("$ref"), str)}
    if not references:
        return
    rules: dict[Hashable, list[list[Hashable]]] = {}
    for schema in schemas:
        # A value must satisfy every condition, and satisfies one if it can fill all subschemas of any one alternative.
        conditions = {(id(schema), number): ways for number, ways in enumerate(_conditions(schema, root))}
        rules[id(schema)] = [list(conditions)]
        for condition, alternatives in conditions.items():
            rules[condition] = [list(map(id, needed)) for needed in alternatives]
    finite = rules_that_end(rules)
    for reference in sorted(references):
        if isinstance(target := resolve(reference, root), dict) and id(target) not in finite:
            raise StokerError(
                f"the schema at {reference[:80]!r} has no finite value, since it requires a $ref that leads back to "
                "itself. Make a property in that loop optional or nullable, or let an array in it be empty."
            )


def _conditions(schema: Json, root: Json) -> Iterator[list[list[Any]]]:
    """Yields each condition that a schema puts on a value, as alternatives that list the subschemas they need."""
    yield [[resolve(schema.get("$ref"), root), *_members(schema, "allOf")]]
    for keyword in ("anyOf", "oneOf"):
        if branches := _members(schema, keyword):
            yield [[branch] for branch in branches]
    if types := schema.get("type"):
        yield [_required_members(schema, name) for name in (types if isinstance(types, list) else [types])]


def _required_members(schema: Json, type_name: Any) -> list[Any]:
    """Returns the subschemas that even the smallest value of this type must fill."""
    if type_name == "array" and isinstance(count := schema.get("minItems"), int):
        prefix = _members(schema, "prefixItems")
        return [*prefix, schema.get("items")][: max(count, 0)]
    if type_name != "object":
        return []
    declared = properties(schema)
    undeclared = None if "patternProperties" in schema else schema.get("additionalProperties")
    needed = [declared.get(name, undeclared) for name in _members(schema, "required") if isinstance(name, str)]
    return [*needed, undeclared] if schema.get("minProperties") and not declared else needed


def _choices_if_costly(schema: Json, root: Json) -> int:
    """Returns how many choices the start of a value has, or 0 if the schema is sure to be cheap."""
    choices, unread = 0, [schema]
    while unread and choices <= _MAX_CHEAP_CHOICES:
        if isinstance(inner := unread.pop(), dict):
            alternatives = _same_value(inner, root)
            choices += len(alternatives) + len(properties(inner))
            unread += alternatives
            if not _COSTLY_KEYWORDS.isdisjoint(inner) and (inner is schema or "allOf" in schema):
                return choices + 1
    return choices if choices > _MAX_CHEAP_CHOICES else 0


def _same_value(schema: Json, root: Json) -> list[Any]:
    """Returns the subschemas that describe the schema's own value, and not a member of it."""
    target = [resolve(schema["$ref"], root)] if "$ref" in schema else []
    return target + _members(schema, *_COMBINATORS)


def _members(schema: Json, *keywords: str) -> list[Any]:
    """Returns the items of the lists, and the values of the objects, that these keywords hold."""
    members: list[Any] = []
    for keyword in keywords:
        if isinstance(held := schema.get(keyword), dict | list):
            members += held.values() if isinstance(held, dict) else held
    return members


def _grammar(schema: Json, root: Json) -> str:
    """Descriptions are left out, so that a part which many tools repeat is the same text and is tried once."""
    own = {keyword: value for keyword, value in schema.items() if keyword not in ("description", "title")}
    if "pattern" in own:
        own["type"] = "string"  # or the walk could choose a value of another type
    return f"start: {json_rule(definitions_for(own, root) | own)}"
