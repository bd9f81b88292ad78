"""A tool's schema reaches the model whole, also where the template writes it in a notation of its own."""

import copy
import random
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from transformers import AutoTokenizer

from stoker.chat.conversation import Conversation, Message, Tool
from stoker.chat.grammar.spec import AnswerConstraints
from tests.support.models.chat_models import OTHER_TEMPLATES, byte_format, prompt_text, published

QUESTION = Message("user", "Ship it.")
NOTATIONS = ["gemma4", "gpt-oss"]  # the dialects whose templates do not write schemas as JSON


class Place(BaseModel):
    city: str = Field(description="In English.")
    floor: Literal[1, 2] = 1


class Order(BaseModel):
    to: Place
    speed: Literal["overnight"] | None = None
    stops: list[Place]
    weight: Annotated[int, Field(ge=1)] | str


def declaration(form, schema):
    return prompt_text(form, Conversation([QUESTION], [Tool("ship", "Ships.", schema)]))


def test_gemma_prompt_shows_all_of_a_pydantic_schema(formats):
    place = "properties:{city:{description:'In English.',type:'STRING'},"
    place += "floor:{description:'default: 1, enum: [1, 2]',type:'INTEGER'}},required:['city'],type:'OBJECT'"
    assert (
        "declaration:ship{description:'Ships.',parameters:{properties:{"
        "speed:{description:'default: null',enum:['overnight'],nullable:true,type:'STRING'},"
        f"stops:{{items:{{{place}}},type:'ARRAY'}},to:{{{place}}},"
        """weight:{description:'anyOf: [{"minimum": 1, "type": "integer"}, {"type": "string"}]',"""
        "type:'INTEGER | STRING'}},required:['to','stops','weight'],type:'OBJECT'}}"
    ) in declaration(formats("gemma4"), Order.model_json_schema()).replace('<|"|>', "'")


def test_gpt_oss_prompt_shows_all_of_a_pydantic_schema(formats):
    place = "{\n    // In English.\n    city: string,\n    // default: 1\n    floor?: 1 | 2,\n}"
    assert (
        f'// Ships.\ntype ship = (_: {{\nto: {place},\nspeed?: "overnight" | null, // default: null,\n'
        f"stops: {place}[],\nweight: number /* minimum: 1 */ | string,\n}}) => any;"
    ) in declaration(formats("gpt-oss"), Order.model_json_schema())


@pytest.mark.parametrize("name", NOTATIONS)
def test_simple_schema_is_rendered_as_transformers_does(formats, chat_models, name):
    properties = {
        "a": {"type": "string", "enum": ["x", "y"], "description": "One."},
        "b": {"type": "array", "items": {"type": "integer"}},
        "c": {"type": "object", "properties": {"d": {"type": "boolean"}}, "required": ["d"]},
        "e": {"type": "object", "title": "E"} if name == "gpt-oss" else {"type": "object"},
    }
    tool = Tool("f", "Does.", {"type": "object", "properties": properties, "required": ["a"], "title": "Arguments"})
    oracle = AutoTokenizer.from_pretrained(chat_models(name))
    chat = [{"role": "user", "content": QUESTION.text}]
    expected = oracle.apply_chat_template(chat, [tool.for_template()], add_generation_prompt=True).input_ids
    assert formats(name).prepare(Conversation([QUESTION], [tool]), AnswerConstraints(), 4096).prompt == expected


def random_schema(rng, planted, definitions, depth):
    """Returns a random schema. Each word and number in it is distinct, and is added to `planted`."""

    def number():
        planted.append(str(70_000 + len(planted)))
        return int(planted[-1])

    def word():
        return f"w{number()}"

    def inner():
        return random_schema(rng, planted, definitions, depth - 1)

    def reference():
        name = f"D/{len(definitions)}"
        definitions[name] = {}  # reserves the name, since `inner` may add definitions
        definitions[name] = inner()
        return {"$ref": f"#/$defs/{name.replace('/', '~1')}"}

    leaves = [
        lambda: {"const": rng.choice([word, number])()},
        lambda: {"enum": [word(), number(), None]},
        lambda: {"type": "string", "enum": [word()], "default": word()},
        lambda: {"type": ["integer", "null"], "enum": [number()], "default": number()},
        lambda: {"type": ["string", "number"], "pattern": word(), "maximum": number()},
        lambda: {"type": "object", "required": [word()]},
        lambda: {"$ref": rng.choice(["#", "#/$defs/D~10", "#/nowhere"])},
        lambda: {rng.choice(["type", "properties", "items", "enum", "anyOf", "required"]): number()},
    ]
    branches = [
        reference,
        lambda: {"type": "array", "items": inner(), "minItems": number()},
        lambda: {"type": "array", rng.choice(["items", "prefixItems"]): [inner(), inner()]},
        lambda: {"type": "object", "properties": {word(): inner(), "type": inner(), "any": True}},
        lambda: {"type": "object", "additionalProperties": inner()},
        lambda: {rng.choice(["anyOf", "oneOf"]): [inner(), {"type": "null"}]},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
    ]
    schema = rng.choice(branches if depth and rng.random() < 0.8 else leaves)()
    return schema | ({rng.choice(["description", "title"]): word()} if rng.random() < 0.4 else {})


def check_random_schemas(form, count):
    rng = random.Random(0)
    for _ in range(count):
        planted, definitions = [], {}
        schema = random_schema(rng, planted, definitions, 3)
        if "title" in schema or rng.random() < 0.8:
            schema = {"type": "object", "properties": {"a": schema}}
        schema["$defs"] = definitions
        original = copy.deepcopy(schema)
        prompt = declaration(form, schema)
        assert [each for each in planted if each not in prompt] == [], (schema, prompt)
        assert schema == original  # grammars and parsers use the client's schema, so it must not change


def test_every_word_and_number_of_a_schema_reaches_the_model(formats, dialect):
    check_random_schemas(formats(dialect), 300 if dialect in NOTATIONS else 20)


@pytest.mark.parametrize("template", OTHER_TEMPLATES)
def test_schemas_reach_the_model_through_other_versions_of_the_templates(tmp_path, template):
    check_random_schemas(byte_format(tmp_path, OTHER_TEMPLATES[template], published(template)), 100)


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("links", [1, 2])
def test_references_that_chain_or_multiply_give_a_prompt_of_bounded_size(formats, name, links):
    definitions = {
        str(level): {"properties": {f"p{level}_{n}": {"$ref": f"#/$defs/{level + 1}"} for n in range(links)}}
        for level in range(1000)
    }
    schema = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": definitions}
    prompt = declaration(formats(name), schema)
    assert "p999_0" in prompt and len(prompt) < 30 * len(str(schema))
