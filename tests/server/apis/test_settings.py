"""Every setting that another server or an official SDK documents is honoured, refused by name, or changes nothing."""

import itertools
import json
import math
import re
from typing import get_type_hints

import pytest
from anthropic.types import message_create_params as anthropic_params
from anthropic.types.beta import message_create_params as anthropic_beta_params
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params as response_params
from openai.types.responses.response_text_config_param import ResponseTextConfigParam
from openai.types.shared_params import Reasoning as ReasoningParam

from stoker import Sampling, StokerError
from stoker.server.apis.chat_fields import ChatFields
from stoker.server.apis.completions import CompletionFields
from stoker.server.apis.messages_fields import MessagesFields
from stoker.server.apis.responses_fields import ResponsesFields, TextOptions
from stoker.server.fields.thinking import ReasoningOptions
from tests.server.test_any_body import VALUES
from tests.support.models.chat_models import THOUGHT, WEATHER

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
APIS = {
    CHAT: (ChatFields, {"messages": HELLO}),
    COMPLETIONS: (CompletionFields, {"prompt": "Hello"}),
    MESSAGES: (MessagesFields, {"messages": HELLO, "max_tokens": 99}),
    RESPONSES: (ResponsesFields, {"input": HELLO}),
}
EACH_API = pytest.mark.parametrize("path", APIS)

# The fields that change nothing in an answer, by the reason.
IGNORED = {
    "there is one model": "model fallbacks fallback_credit_token",
    "for accounts, routing and logs": """user safety_identifier metadata store service_tier speed inference_geo betas
        billing_policy user_profile_id workspace_id access_programs storage_routing priority request_id session_id
        diagnostics id_slot verbose timings_per_token return_progress sse_ping_interval stream_interval stream_options
        keep_alive""",
    "for speed alone": """cache_control prompt_cache_key prompt_cache_options prompt_cache_retention prediction
        n_cache_reuse backend_sampling num_batch num_gpu num_thread main_gpu use_mmap guided_decoding_backend""",
    "the context is never cut": "n_keep n_discard num_keep num_ctx",
    "they tune what is refused": """background_options mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold
        dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers adaptive_decay grammar_triggers
        length_penalty truncation_side spaces_between_special_tokens""",
    "for images and hosted tools": "image max_tool_calls media_io_kwargs mm_processor_kwargs",
    "the reasoning itself is sent": "summary generate_summary",
    "for a route that is not here": "reasoning_control",
}
# From llama-server's README and request schema, vLLM's request classes and Ollama's API.
OTHER_SERVERS = """
    n_predict n_indent n_keep n_discard n_cmpl n_cache_reuse t_max_predict_ms response_fields top_k top_p min_p
    top_n_sigma xtc_probability xtc_threshold typical_p temperature dynatemp_range dynatemp_exponent repeat_last_n
    repeat_penalty frequency_penalty presence_penalty dry_multiplier dry_base dry_allowed_length dry_penalty_last_n
    dry_sequence_breakers mirostat mirostat_tau mirostat_eta adaptive_target adaptive_decay seed n_probs min_keep
    backend_sampling post_sampling_probs lora json_schema grammar grammar_lazy grammar_triggers preserved_tokens
    logit_bias ignore_eos stop samplers cache_prompt return_tokens return_progress sse_ping_interval timings_per_token
    verbose id_slot echo reasoning_control
    use_beam_search repetition_penalty watermarking length_penalty stop_token_ids include_stop_str_in_output min_tokens
    skip_special_tokens spaces_between_special_tokens truncate_prompt_tokens truncation_side prompt_logprobs
    logprob_token_ids allowed_token_ids bad_words add_special_tokens structured_outputs priority request_id session_id
    return_tokens_as_token_ids return_token_ids cache_salt kv_transfer_params ec_transfer_params vllm_xargs best_of
    repetition_detection stream_interval guided_json guided_regex guided_choice guided_grammar
    guided_whitespace_pattern guided_decoding_backend structural_tag logits_processors response_format
    options format keep_alive truncate shift num_predict num_keep num_ctx num_batch num_gpu num_thread main_gpu use_mmap
    tfs_z penalize_newline
"""
OTHER_SERVERS_CHAT = """
    reasoning_format generation_prompt parse_tool_calls chat_template_kwargs reasoning_effort reasoning think documents
    include_reasoning add_generation_prompt continue_final_message chat_template media_io_kwargs mm_processor_kwargs
    return_prompt_text reasoning_budget_tokens thinking_budget_tokens reasoning_budget_message thinking_token_budget
"""


def unaccounted(fields, names):
    known = {*fields.unsupported, *fields.model_fields, *" ".join(IGNORED.values()).split()}
    aliases = (getattr(each.validation_alias, "choices", ()) for each in fields.model_fields.values())
    return set(names) - known.union(*aliases)


@pytest.mark.parametrize(
    ("fields", "parameters"),
    [
        (ChatFields, chat_params.CompletionCreateParamsStreaming),
        (CompletionFields, completion_params.CompletionCreateParamsStreaming),
        (MessagesFields, anthropic_params.MessageCreateParamsStreaming),
        (MessagesFields, anthropic_beta_params.MessageCreateParamsStreaming),
        (ResponsesFields, response_params.ResponseCreateParamsStreaming),
        (TextOptions, ResponseTextConfigParam),
        (ReasoningOptions, ReasoningParam),
    ],
)
def test_every_parameter_of_the_sdks_is_accounted_for(fields, parameters):
    assert (names := get_type_hints(parameters)) and not unaccounted(fields, names)


@EACH_API
def test_every_field_of_the_other_servers_is_accounted_for(path):
    names = OTHER_SERVERS + ("" if path == COMPLETIONS else OTHER_SERVERS_CHAT)
    assert not unaccounted(APIS[path][0], names.split())


def checked(path, **given):
    fields, body = APIS[path]
    return fields.checked(body | given)


def chat_request_of(path, defaults=(), **given):
    fields = checked(path, **given)
    return fields.chat_request(*([fields.history((), None)] if path == RESPONSES else []), dict(defaults))


def sampling(path, defaults=(), **given):
    return (
        checked(path, **given).sampling(dict(defaults))
        if path == COMPLETIONS
        else chat_request_of(path, defaults, **given).sampling
    )


@EACH_API
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2, "repeat_last_n": 64}),
        ({"repeat_penalty": 1.2, "repeat_last_n": -1}, {"repetition_penalty": 1.2, "repeat_last_n": -1}),
        ({"repetition_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"min_tokens": 5, "cache_salt": "a"}, {"min_tokens": 5, "cache_salt": "a"}),
        ({"seed": -1, "stop": "", "top_k": 0}, {}),
        ({"stop": "a", "include_stop_str_in_output": True}, {"stop": "a", "include_stop_str_in_output": True}),
        ({"logit_bias": [[5, 1.5], [6, False], [5, 1]]}, {"logit_bias": {5: 2.5, 6: -math.inf}}),
        ({"logit_bias": {"5": -2}}, {"logit_bias": {5: -2}}),
        ({"options": {"top_k": 3, "seed": 1, "num_ctx": 8192}, "seed": 2}, {"top_k": 3, "seed": 2}),
        ({"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "top_n_sigma": -1, "xtc_probability": 0, "lora": []}, {}),
    ],
    ids=json.dumps,
)
def test_a_sampling_field_means_what_it_does_on_its_own_server(path, given, meant):
    assert sampling(path, **given) == Sampling(max_tokens=99 if path == MESSAGES else None, **meant)


@pytest.mark.parametrize(
    ("path", "given", "limit"),
    [
        *((path, {"n_predict": 7, "max_tokens": 9}, 7) for path in (CHAT, COMPLETIONS, RESPONSES)),
        (CHAT, {"n_predict": 0}, 0),
        (CHAT, {"n_predict": -1}, None),
        (CHAT, {"max_tokens": -1}, None),
        (CHAT, {"max_completion_tokens": -1, "max_tokens": 9}, None),
        (CHAT, {"options": {"num_predict": -2}}, None),
        (CHAT, {"options": {"num_predict": 7}}, 7),
        (RESPONSES, {"max_output_tokens": 7}, 7),
    ],
)
def test_each_name_for_max_tokens_sets_the_limit(path, given, limit):
    assert sampling(path, {"max_tokens": 16}, **given).max_tokens == limit


@EACH_API
def test_any_value_in_any_field_is_read_or_refused(path):
    fields, refusals = APIS[path][0], 0
    for name, value in itertools.product(
        [*fields.model_fields, *fields.unsupported], [*VALUES, 10**400, [[1, 10**400]]]
    ):
        try:
            assert isinstance(sampling(path, **{name: value}), Sampling)
        except StokerError:
            refusals += 1
    assert refusals


def test_a_requests_repetition_penalty_ignores_the_default_window():
    defaults = {"repetition_penalty": 1.05, "repeat_last_n": 64}
    assert sampling(CHAT, defaults) == Sampling(**defaults)
    assert sampling(CHAT, defaults, repetition_penalty=1.2) == Sampling(repetition_penalty=1.2)


@EACH_API
@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"options": {"typical_p": 0.7}}, "typical_p"),
        ({"dry_multiplier": 0.8}, "dry_multiplier"),
        ({"top_n_sigma": 1}, "top_n_sigma"),
        ({"adaptive_target": 0}, "adaptive_target"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"skip_special_tokens": False}, "skip_special_tokens"),
        ({"logit_bias": [["Hello", -1]]}, "logit_bias"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty and repetition_penalty"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"guided_choice": []}, "guided_choice"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
    ],
    ids=json.dumps,
)
def test_an_unsupported_field_is_refused_by_name(path, given, named):
    with pytest.raises(StokerError, match=named):
        sampling(path, **given)


@pytest.mark.parametrize(
    ("path", "given", "named"),
    [
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"reasoning_format": "none"}, "reasoning_format"),
        (CHAT, {"reasoning": {"exclude": True}}, "exclude"),
        (CHAT, {"guided_regex": "a", "format": "json"}, "guided_regex and format"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        (MESSAGES, {"n": 2}, "support n"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "mode"),
        (RESPONSES, {"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "tool_choice"),
    ],
)
def test_a_field_that_one_api_does_not_support_is_refused_by_name(path, given, named):
    with pytest.raises(StokerError, match=named):
        chat_request_of(path, **given)


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("given", "thinking", "effort"),
    [
        ({}, None, None),
        ({"think": False}, False, None),
        ({"think": "high"}, None, "high"),
        ({"reasoning": {"effort": "low", "max_tokens": 99}}, None, "low"),
        ({"reasoning": {"enabled": False}}, False, None),
        ({"reasoning_effort": "none", "thinking_token_budget": 99}, None, "none"),
        ({"thinking": {"type": "enabled", "budget_tokens": 99}}, True, None),
        ({"enable_thinking": False}, False, None),
    ],
)
def test_each_field_for_thinking_sets_the_switch_or_the_effort(path, given, thinking, effort):
    conversation = chat_request_of(path, **given).conversation
    assert (conversation.thinking, conversation.effort) == (thinking, effort)


@pytest.mark.parametrize(
    ("path", "given", "kept"),
    [
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}, "ab"),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}, "b"),
        (CHAT, {"reasoning": {"context": "current_turn"}}, ""),
    ],
)
def test_earlier_reasoning_is_cleared_on_request(path, given, kept):
    first, second = ({"role": "assistant", "content": [{"type": "thinking", "thinking": text}]} for text in "ab")
    messages = chat_request_of(path, messages=[*HELLO, first, *HELLO, second, *HELLO], **given).conversation.messages
    assert "".join(message.reasoning for message in messages) == kept


@pytest.fixture
def running(servers):
    return servers("qwen-xml")


def answer(running, path, **given):
    """Returns a reply's text, with thinking off. The weights are random, so only a grammar can give it a form."""
    body = APIS[path][1] | {"chat_template_kwargs": {"enable_thinking": False}, "seed": 0, "max_tokens": 40} | given
    reply = running.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    if path in (MESSAGES, RESPONSES):
        return (reply.json() if path == MESSAGES else reply.json()["output"][0])["content"][0]["text"].strip()
    choice = reply.json()["choices"][0]
    return (choice["text"] if path == COMPLETIONS else choice["message"]["content"]).strip()


YES_OR_NO = 'root ::= "yes" | "no"'
ENUM = {"enum": ["yes", "no"]}


@EACH_API
@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"grammar": YES_OR_NO}, "yes|no"),
        ({"guided_grammar": 'start: WORD\nWORD: "yes" | "no"'}, "yes|no"),
        ({"structured_outputs": {"grammar": YES_OR_NO}}, "yes|no"),
        ({"structured_outputs": {"choice": ["a.b", 'say "é"']}}, 'a\\.b|say "é"'),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"json_schema": ENUM, "guided_json": json.dumps(ENUM), "grammar": "", "guided_regex": ""}, '"yes"|"no"'),
        ({"response_format": {"type": "json_object", "schema": ENUM}}, '"yes"|"no"'),
        ({"response_format": {"type": "json_schema", "schema": ENUM}}, '"yes"|"no"'),
        ({"format": ENUM}, '"yes"|"no"'),
        ({"format": "json", "max_tokens": 6}, r"\{.*"),
    ],
    ids=json.dumps,
)
def test_each_name_for_a_format_is_enforced(running, path, given, pattern):
    assert re.fullmatch(pattern, answer(running, path, **given))


@EACH_API
def test_a_wrong_grammar_is_refused(running, path):
    for grammar in ("root ::= missing", 'root ::= ("a"', "start: {"):
        reply = running.http.post(path, json=APIS[path][1] | {"grammar": grammar})
        assert reply.status_code == 400 and "grammar" in reply.json()["error"]["message"]


def test_messages_with_max_tokens_0_fills_the_prefix_cache(running):
    fields = {
        "model": "m",
        "messages": [{"role": "user", "content": "Warm. " * 200}],
        "thinking": {"type": "between_tools"},
    }
    warming, later = (running.claude.messages.create(max_tokens=tokens, **fields) for tokens in (0, 1))
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert later.usage.cache_read_input_tokens > 200


def test_between_tools_turns_thinking_off(running, say):
    prompts = say(running, "Hi.", "Hi.", f"{THOUGHT}</think>Hi.")
    for kind in ("between_tools", "disabled", "adaptive"):
        running.claude.messages.create(model="m", messages=HELLO, max_tokens=9, thinking={"type": kind})
    assert prompts[0] == prompts[1] != prompts[2]


def test_a_prefix_is_shared_only_under_the_same_salt(running):
    def cached(**given):
        reply = running.http.post(COMPLETIONS, json={"prompt": "Salt. " * 100, "max_tokens": 1} | given)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    salts = [None, "a", "b", None, "a"]
    assert [cached(cache_salt=salt) for salt in salts] == [False, False, False, True, True]
    assert not cached(cache_prompt=False)


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_allowed_tools_keeps_all_tools_in_the_prompt_and_forces_an_allowed_one(running, path):
    def tool(name, **more):
        return {"type": "function"} | ({"function": {"name": name, **more}} if path == CHAT else {"name": name, **more})

    def post(*names):
        allowed = {"mode": "required", "tools": list(map(tool, names))}
        choice = {"type": "allowed_tools"} | ({"allowed_tools": allowed} if path == CHAT else allowed)
        return running.http.post(path, json=body | {"tool_choice": choice})

    closed = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [tool("weather", parameters=WEATHER), tool("clock", parameters=closed)]
    body = APIS[path][1] | {"tools": tools, "think": False, "parallel_tool_calls": False, "max_tokens": 60}
    reply, free = post("clock").json(), running.http.post(path, json=body | {"max_tokens": 1}).json()
    call = reply["choices"][0]["message"]["tool_calls"][0]["function"] if path == CHAT else reply["output"][-1]
    assert call["name"] == "clock"
    tokens = "prompt_tokens" if path == CHAT else "input_tokens"
    assert reply["usage"][tokens] == free["usage"][tokens]
    assert "tool_choice" in post("clock", "missing").json()["error"]["message"]
