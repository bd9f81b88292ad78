"""A request that would cost too much is refused before the work is done. No test here measures time."""

import asyncio
import json
import random
import threading
from functools import partial
from http.client import HTTPConnection
from unittest.mock import Mock

import httpx
import pytest

from stoker.chat.cancellation import PreparationCancelledError, cancelled
from stoker.chat.tokenizer import Tokenizer
from stoker.sampling import Sampling
from stoker.server import body
from stoker.server.access import Access
from stoker.server.apis.chat_fields import ChatFields
from stoker.server.errors import RequestError
from stoker.server.limits import admission, cost, json_size
from stoker.server.limits.admission import Admission, current_reservation
from stoker.server.replicas.affinity import Affinity

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
HI = {"role": "user", "content": "a"}
GOOD = {"messages": [HI], "input": "Hi", "max_tokens": 1}
TOOL = {"type": "function", "function": {"name": "f"}}
KIB, MIB = 2**10, 2**20
PATIENCE_S = 120


def calls(count, name="f", arguments="{}"):
    made = [{"id": str(id_), "function": {"name": name, "arguments": arguments}} for id_ in range(count)]
    results = [{"role": "tool", "content": "a", "tool_call_id": each["id"]} for each in made]
    return {"messages": [HI, {"role": "assistant", "tool_calls": made}, *results]}


def references(count):
    tool = {"name": "f", "description": "a" * 500_000, "defer_loading": True}
    blocks = [{"type": "tool_reference", "tool_name": "f"}] * count
    return {"tools": [tool], "messages": [{"role": "user", "content": blocks}]}


TOO_COSTLY = {  # the route, what makes the fields, and the field and the limit that the refusal names
    "scores": (COMPLETIONS, lambda: {"prompt": [9] * 500, "echo": True, "logprobs": 128, "n": 32}, "echo", "1,048,576"),
    "echo": (COMPLETIONS, lambda: {"prompt": ["-" * 8000] * 32, "echo": True, "n": 128}, "echo", "16,777,216"),
    "stop ids": (CHAT, lambda: {"stop_token_ids": [9] * 500_000, "n": 128}, "stop_token_ids", "4,096"),
    "biases": (CHAT, lambda: {"logit_bias": dict.fromkeys(range(5000), 1), "n": 128}, "logit_bias", "524,288"),
    "stop": (CHAT, lambda: {"stop": "a" * 1025}, "stop", "1,024"),
    "messages": (CHAT, lambda: {"messages": [HI] * 20_001}, "messages", "20,000"),
    "one-letter messages": (CHAT, lambda: {"messages": [HI] * 200_000}, "messages", "400,000"),
    "Anthropic's messages": (MESSAGES, lambda: {"messages": [HI] * 20_001}, "messages", "20,000"),
    "input": (RESPONSES, lambda: {"input": [HI] * 20_001}, "input", "20,000"),
    "tools": (CHAT, lambda: {"tools": [TOOL] * 2049}, "tools", "2,048"),
    "schemas": (MESSAGES, lambda: {"tools": [{"input_schema": {"a": "a" * 4 * MIB}}]}, "tools", "4,194,304"),
    "calls": (CHAT, lambda: calls(513), "calls", "262,144"),
    "name": (CHAT, lambda: calls(1, name="f" * 1025), "name", "1,024"),
    "arguments": (CHAT, lambda: calls(1, arguments="[]," * 200_001), "arguments", "400,000"),
    "references": (MESSAGES, lambda: references(1000), "tool_reference", "33,554,432"),
    "variables": (
        CHAT,
        lambda: {"messages": [HI] * 100, "chat_template_kwargs": {"eos_token": "a" * 400_000}},
        "chat_template_kwargs",
        "33,554,432",
    ),
    "metadata": (RESPONSES, lambda: {"metadata": {"a": "a" * 65_536}}, "metadata", "65,536"),
}


def refusal(response, status=400):
    assert response.status_code == status
    return response.json()["error"]["message"]


@pytest.mark.parametrize("case", TOO_COSTLY)
def test_a_refusal_names_the_field_and_the_limit(http, case):
    path, fields, field, limit = TOO_COSTLY[case]
    message = refusal(http.post(path, json=GOOD | fields() | {"stream": True}))
    assert field in message and limit in message


@pytest.mark.parametrize(
    ("value", "limit"), [(b"[]", "400,000"), (b"0", "1,200,000"), (b"9" * 4000, "8,000,000")], ids=range(3)
)
def test_a_wide_ignored_field_is_refused_without_being_parsed(http, monkeypatch, value, limit):
    monkeypatch.setattr(body, "from_json", None)
    monkeypatch.setattr("stoker.server.replicas.affinity.from_json", None)
    content = b'{"prompt": "Hi", "ignored": [%b0]}' % ((value + b",") * (30_000_000 // (len(value) + 1)))
    message = refusal(http.post(COMPLETIONS, content=content))
    assert "ignored" in message and limit in message
    assert Affinity.of(content) == Affinity()


def count_structure(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count_structure, value.values()))
    return 1 + sum(map(count_structure, value)) if isinstance(value, list) else 0


@pytest.mark.parametrize("seed", range(20))
def test_values_are_counted_as_a_parser_finds_them(monkeypatch, seed):
    rng = random.Random(seed)

    def made(depth):
        text = "".join(rng.choices('\\\\""[{,:é\n', k=rng.randrange(12)))
        return rng.choice([[made(depth - 1), text], {text: made(depth - 1), "b": made(depth - 1)}]) if depth else text

    value = {"field": made(4)}
    content = json.dumps(value).encode()
    monkeypatch.setattr(json_size, "_SLICE_BYTES", rng.randrange(1, 20))
    monkeypatch.setattr(json_size, "MAX_STRUCTURE", count_structure(value))
    json_size.check_values(content)
    monkeypatch.setattr(json_size, "MAX_STRUCTURE", count_structure(value) - 1)
    with pytest.raises(RequestError, match="With field,"):
        json_size.check_values(content)


@pytest.mark.parametrize("path", ["/tokenize", "/v1/messages/count_tokens"])
def test_text_that_is_too_long_to_count_is_not_tokenized(http, tokenized_lengths, path):
    text = "słowo " * 760_000  # under the limit in characters, and over it in bytes
    fields = {"prompt": text} if path == "/tokenize" else {"messages": [HI | {"content": text}]}
    assert "5,242,880" in refusal(http.post(path, json=fields))
    assert not tokenized_lengths


def test_detokenize_refuses_too_many_tokens(http):
    assert "1,048,576" in refusal(http.post("/detokenize", json={"tokens": [9] * (2**20 + 1)}))


def test_item_references_cannot_multiply_a_stored_answer(running, say, monkeypatch):
    say(running, "A long answer.")
    [item] = running.http.post(RESPONSES, json={"input": "Hi"}).json()["output"]
    monkeypatch.setattr("stoker.chat.size.MAX_CHARACTERS", 100)
    assert "characters in input" in refusal(running.http.post(RESPONSES, json={"input": [{"id": item["id"]}] * 10}))


def test_real_use_is_within_the_limits_of_a_body():
    schema = {"properties": {f"p{n}": {"type": "string", "description": "A parameter."} for n in range(100)}}
    tools = [{"function": {"name": f"f{n}", "parameters": schema}} for n in range(300)]
    content = json.dumps({"messages": calls(1)["messages"] * 667, "tools": tools, "ids": [99_999] * 262_144})
    conversation = ChatFields.checked(body.parsed(content.encode())).conversation()
    assert (len(conversation.messages), len(conversation.tools)) == (2001, 300)


async def dispatch(scope, receive, send):
    await scope["work"]()


def with_reservation(work, middleware):
    """Runs `work` as the handler of a request whose client stays."""
    return middleware({"work": work}, asyncio.Event().wait, None)


def admitted(tokens, n=1, streams=False, **settings):
    result = []

    async def work():
        result.append(cost.admit([[9] * tokens], Sampling(**settings), n, 262_145, streams))

    asyncio.run(with_reservation(work, Admission(dispatch)))
    return result[0]


def test_the_products_of_fields_are_bounded_above_real_use():
    assert admitted(262_144, max_tokens=1, logprobs=1, prompt_logprobs=1).max_tokens == 1  # as lm_eval scores
    assert admitted(100_000, n=128).max_tokens is None
    with pytest.raises(RequestError, match="4,128,000"):
        admitted(2000, n=16, max_tokens=16, logprobs=128, prompt_logprobs=128)
    with pytest.raises(RequestError, match="tokens times n"):
        admitted(262_144, n=128)


def test_answer_logprobs_are_bounded_unless_streamed():
    assert admitted(10, logprobs=20).max_tokens == 2**20 // 21
    assert admitted(10, logprobs=20, streams=True).max_tokens is None
    assert admitted(262_000, logprobs=20, max_tokens=10**6).max_tokens == 10**6  # the context ends it first
    with pytest.raises(RequestError, match="max_tokens"):
        admitted(10, logprobs=20, max_tokens=100_000)


def test_large_requests_share_a_budget_that_leaves_room_for_small_ones():
    async def scenario():
        middleware, done = Admission(dispatch), asyncio.Event()

        async def start(nbytes):
            async def work():
                current_reservation().reserve(nbytes)
                await done.wait()

            task = asyncio.create_task(with_reservation(work, middleware))
            await asyncio.sleep(0)
            return task

        tasks = [await start(size * MIB) for size in [400] * 3 + [30] * 25 + [1] * 50]
        done.set()
        errors = await asyncio.gather(*tasks, return_exceptions=True)
        assert {index: error.status for index, error in enumerate(errors) if error} == {2: 429, 27: 429}
        assert middleware.reserved_bytes == 0

    asyncio.run(scenario())


def test_large_requests_wait_to_be_prepared_and_small_ones_do_not():
    async def scenario():
        middleware, done, started = Admission(dispatch), asyncio.Event(), []

        def start(size):
            async def work():
                await current_reservation().start_preparing(size)
                started.append(size)
                await done.wait()

            return asyncio.create_task(with_reservation(work, middleware))

        tasks = list(map(start, [30 * MIB] * 3 + [500 * KIB] * 3 + [KIB] * 3))
        await asyncio.sleep(0)
        assert started == [30 * MIB] + [500 * KIB] * 2 + [KIB] * 3
        done.set()
        await asyncio.gather(*tasks)
        assert len(started) == len(tasks)

    asyncio.run(scenario())


def test_a_body_counts_against_the_budget_only_until_its_response(http, monkeypatch):
    monkeypatch.setattr(admission, "MEMORY_LIMITS", [(100 * KIB, 2 * MIB)])
    assert "Try again" in refusal(http.post(COMPLETIONS, json={"prompt": "Hi", "ignored": "a" * MIB}), 429)
    for _ in range(5):
        assert http.post("/tokenize", json={"prompt": "Hi", "ignored": "a" * 100 * KIB}).status_code == 200


@pytest.mark.slow
def test_the_replicas_front_counts_a_body_against_the_budget_until_its_response(monkeypatch):
    from stoker.server.replicas.front import Front  # importing Ray takes seconds

    monkeypatch.setattr(admission, "MEMORY_LIMITS", [(100 * KIB, 2 * MIB)])
    arrived, may_answer = asyncio.Event(), asyncio.Event()

    async def answer(forwarded):
        arrived.set()
        await may_answer.wait()
        yield [{"type": "http.response.start", "status": 200}, {"type": "http.response.body", "body": b"{}"}]

    async def scenario():
        front = Front(Mock(options=lambda **_: Mock(remote=answer)), Access())
        async with httpx.AsyncClient(transport=httpx.ASGITransport(front), base_url="http://localhost") as client:
            post = partial(client.post, COMPLETIONS, json={"prompt": "a" * 200 * KIB})
            first = asyncio.create_task(post())
            await arrived.wait()
            assert "Try again" in refusal(await post(), 429)
            may_answer.set()
            assert (await first).status_code == (await post()).status_code == 200

    asyncio.run(asyncio.wait_for(scenario(), PATIENCE_S))


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES, RESPONSES, "/tokenize"])
def test_health_answers_while_a_body_is_parsed(http, monkeypatch, path):
    parse, statuses = body.from_json, []

    def parse_after_asking(*arguments, **options):
        statuses.append(http.get("/health").status_code)
        return parse(*arguments, **options)

    monkeypatch.setattr(body, "from_json", parse_after_asking)
    assert http.post(path, json=GOOD | ({"prompt": "Hi"} if path == COMPLETIONS else {})).status_code == 200
    assert statuses == [200]


def test_tokenizing_stops_when_the_client_leaves(http, monkeypatch, tokenized_lengths):
    connection, ended = HTTPConnection(http.base_url.host, http.base_url.port), threading.Event()
    encode, errors = Tokenizer.encode, []

    def encode_after_leaving(*arguments, **options):
        connection.close()
        cancelled.get().wait(PATIENCE_S)
        try:
            return encode(*arguments, **options)
        except Exception as error:
            errors.append(type(error))
            raise
        finally:
            ended.set()

    monkeypatch.setattr(Tokenizer, "encode", encode_after_leaving)
    connection.request("POST", "/tokenize", json.dumps({"prompt": "word " * 200_000}))
    assert ended.wait(PATIENCE_S)
    assert errors == [PreparationCancelledError] and sum(tokenized_lengths) < 10_000
