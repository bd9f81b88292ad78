"""`/metrics` agrees with the replies, the engine's statistics and the manual."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from stoker import EngineError, Sampling
from stoker.output import Output
from stoker.server import request_metrics

PATIENCE_S = 60  # reached only by a test that fails
CACHED = {"moe_collect_stats": True, "moe_cache_size": 3}


class Scrape:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        [value] = [each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items()]
        return value


def scrape(running):
    return Scrape(running.http.get("/metrics").raise_for_status().text)


def scrape_until(running, condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition(metric := scrape(running)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return metric


def complete(running, **fields):
    return running.http.post("/v1/completions", json={"ignore_eos": True, **fields}).raise_for_status().json()


def test_counts_agree_with_the_replies(serve, tiny_chat_model):
    running = serve(tiny_chat_model, name='a "quoted"\\name')
    complete(running, prompt=[7] * 70, max_tokens=5)
    again = complete(running, prompt=[7] * 70, max_tokens=3, n=2)
    complete(running, prompt=[8] * 10, max_tokens=0)
    [first] = running.llm.generate([[9]], Sampling(max_tokens=1, temperature=0))[0].token_ids
    complete(running, prompt=[9], temperature=0, stop_token_ids=[first])
    messages = [{"role": "user", "content": "Hello"}]
    fields = {"max_tokens": 4, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    *_, last = running.client.chat.completions.create(model="any", messages=messages, stream=True, **fields)
    assert running.http.post("/v1/completions", json={"prompt": ""}).status_code == 400

    metric, prompt_tokens = scrape(running), 3 * 70 + 10 + 1 + last.usage.prompt_tokens
    for name in ("prompt_tokens_total", "prefix_cache_queries_total", "request_prompt_tokens_sum"):
        assert metric(f"vllm:{name}") == prompt_tokens
    assert metric("vllm:prefix_cache_hits_total") == 2 * again["usage"]["prompt_tokens_details"]["cached_tokens"] == 128
    assert metric("vllm:generation_tokens_total") == metric("vllm:request_generation_tokens_sum") == 5 + 6 + 1 + 4
    reasons = "stop", "length", "abort", "error"
    assert [metric("vllm:request_success_total", finished_reason=each) for each in reasons] == [1, 5, 0, 0]
    assert metric("vllm:time_to_first_token_seconds_count") == metric("vllm:e2e_request_latency_seconds_count") == 6
    assert metric("vllm:inter_token_latency_seconds_count") == 4 + 2 + 2 + 3
    assert metric("vllm:e2e_request_latency_seconds_sum") == pytest.approx(
        metric("vllm:time_to_first_token_seconds_sum") + metric("vllm:inter_token_latency_seconds_sum")
    )
    assert metric("vllm:request_queue_time_seconds_bucket", le="+Inf") == 6 + 1  # with the one from Python
    assert metric("vllm:request_queue_time_seconds_sum") == running.llm.status()["queue_seconds"] > 0
    assert {(each.labels["model_name"], each.labels["engine"]) for each in metric.samples} == {
        ('a "quoted"\\name', "0")
    }
    assert not [family for family in REGISTRY.collect() if ":" in family.name]


def test_drafts_are_counted_alike_in_the_usage_the_timings_and_the_metrics(serve, say, tiny_chat_model, monkeypatch):
    running, text = serve(tiny_chat_model), "one two three four five six seven eight nine ten eleven twelve " * 2
    say(running, answer := text.replace("nine", "9"))
    reply = running.client.completions.create(model="any", prompt=text, max_tokens=99)
    details, metric = reply.usage.completion_tokens_details, scrape(running)
    accepted, rejected = details.accepted_prediction_tokens, details.rejected_prediction_tokens
    assert reply.choices[0].text == answer and accepted > 5 and rejected > 0
    assert (reply.timings["draft_n"], reply.timings["draft_n_accepted"]) == (accepted + rejected, accepted)
    assert metric("vllm:spec_decode_num_draft_tokens_total") == accepted + rejected
    assert metric("vllm:spec_decode_num_accepted_tokens_total") == accepted
    first = metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="0")
    assert 0 < first <= metric("vllm:spec_decode_num_drafts_total") < accepted


def test_latency_histograms_match_a_fake_clock(monkeypatch):
    counts, ticks = request_metrics.RequestMetrics("tiny"), iter([12.0, 12.5, 14.0])
    choice_metrics = request_metrics.ChoiceMetrics(counts, arrived=10.0)
    monkeypatch.setattr(request_metrics, "time", type("Clock", (), {"perf_counter": ticks.__next__}))
    for reason in (None, None, "length"):
        choice_metrics.add(Output(token_ids=[1], finish_reason=reason))
    names = "time_to_first_token", "inter_token_latency", "request_time_per_output_token", "e2e_request_latency"
    sums = [counts.registry.get_sample_value(f"vllm:{name}_seconds_sum", counts.labels) for name in names]
    assert sums == [2, 2, 1, 4]


def test_gauges_show_a_busy_engine_and_preemptions_are_counted(serve, tiny_chat_model, monkeypatch):
    running = serve(tiny_chat_model, num_tokens=160, max_running_requests=2)
    submit, submitted = running.llm.submit, threading.Semaphore(0)
    held, start, stalled, resume = (threading.Event() for _ in range(4))

    def submit_and_stall(prompt, sampling, deliver):
        cancel = submit(prompt, sampling, lambda piece: (stalled.set(), resume.wait(PATIENCE_S), deliver(piece)))
        submitted.release()
        return cancel

    # The engine is held until all three have come, so that they start together, and again at their first token.
    submit([1], Sampling(max_tokens=1), lambda piece: (held.set(), start.wait(PATIENCE_S)))
    assert held.wait(PATIENCE_S)
    monkeypatch.setattr(running.llm, "submit", submit_and_stall)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(complete, running, prompt=[[token] * 40 for token in (1, 2, 3)], max_tokens=60)
        assert all(submitted.acquire(timeout=PATIENCE_S) for _ in range(3))
        start.set()
        assert stalled.wait(PATIENCE_S)
        busy = scrape(running)
        resume.set()
        reply.result()
    names, idle = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"), scrape(running)
    assert [busy(f"vllm:{name}") for name in names] == [2, 1, 4 / 5]
    assert [idle(f"vllm:{name}") for name in names] == [0, 0, 0]
    assert busy("vllm:num_preemptions_total") == 0 < idle("vllm:num_preemptions_total")
    assert idle("vllm:prompt_tokens_total") == 120


def test_a_client_that_leaves_counts_as_an_abort(serve, tiny_chat_model):
    running = serve(tiny_chat_model, max_running_requests=1)
    connection = HTTPConnection(running.http.base_url.host, running.http.base_url.port)
    body = {"prompt": "Hi", "n": 128, "max_tokens": 500, "ignore_eos": True, "stream": True}
    connection.request("POST", "/v1/completions", json.dumps(body))
    connection.getresponse().close()
    connection.close()

    def ended(metric):
        return [metric("vllm:request_success_total", finished_reason=each) for each in ("abort", "length")]

    metric = scrape_until(running, lambda metric: sum(ended(metric)) == 128)
    aborted, whole = ended(metric)
    assert aborted > 0
    assert metric("vllm:e2e_request_latency_seconds_count") == whole


def test_a_failure_counts_as_an_error_and_a_stopped_engine_is_still_scraped(serve, tiny_chat_model, monkeypatch):
    running = serve(tiny_chat_model, **CACHED)
    monkeypatch.setattr(running.llm, "submit", lambda *given: given[-1](EngineError("Gone.")) or (lambda: None))
    assert running.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
    running.llm.close()
    assert scrape(running)("vllm:request_success_total", finished_reason="error") == 1


def test_expert_and_memory_metrics_match_the_statistics_and_the_plan(serve, tiny_chat_model):
    running = serve(tiny_chat_model, **CACHED)
    complete(running, prompt=[5] * 8, max_tokens=11)
    metric, plan = scrape(running), running.llm._plan
    assert metric("stoker:expert_slots") == 3
    assert metric("stoker:decode_steps_total") == metric("stoker:decode_tokens_total") == 10
    assert metric("stoker:expert_lookups_total") == 10 * 3 * 2
    misses = running.llm.decode_miss_stats()["miss_rate"] * 60
    assert metric("stoker:expert_misses_total") == metric("stoker:expert_fetches_total") == round(misses) >= 30
    assert metric("stoker:expert_fetched_bytes_total") == round(misses) * max(plan.slot_classes)
    assert metric("stoker:memory_planned_bytes", memory="host", part="expert slots") == 3 * max(plan.slot_classes)
    assert metric("stoker:memory_limit_bytes", memory="host") == plan.host.limit_bytes


def test_saved_context_metrics_count_hits_and_bytes_by_tier(serve, tiny_chat_model):
    running = serve(tiny_chat_model, num_tokens=192, kv_host_memory="8MiB", kv_min_load=0)
    for token in (7, 7, 8, 7):
        reply = complete(running, prompt=[token] * 170, max_tokens=1)
    metric, chunk_bytes = scrape(running), 64 + 128 * 3 * 2 * 2 * 64 * 2
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 128
    assert [metric("stoker:kv_hit_tokens_total", tier=tier) for tier in ("device", "host")] == [160, 128]
    assert metric("stoker:kv_read_bytes_total", tier="host") == chunk_bytes
    assert metric("stoker:kv_written_bytes_total") == metric("stoker:kv_used_bytes") == 2 * chunk_bytes
    assert (metric("stoker:kv_capacity_bytes"), metric("stoker:kv_faults_total")) == (8 << 20, 0)


def test_expert_counters_are_absent_without_moe_collect_stats(running):
    ours = {family.name for family in scrape(running).families if family.name.startswith("stoker:")}
    assert {name.split("_")[0] for name in ours} == {"stoker:memory", "stoker:kv"}


@pytest.mark.parametrize("path", ["/metrics", "/page/figures"])
def test_health_answers_while_a_route_waits_for_statistics(running, monkeypatch, path):
    entered, release = threading.Event(), threading.Event()
    monkeypatch.setattr(running.llm, "decode_routing_stats", lambda: (entered.set(), release.wait(), None)[-1])
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(running.http.get, path)
        try:
            assert entered.wait(PATIENCE_S)
            assert running.http.get("/health").status_code == 200
        finally:
            release.set()
        assert waiting.result().status_code == 200


def test_the_manual_lists_every_metric(serve, tiny_chat_model):
    text = serve(tiny_chat_model, **CACHED).http.get("/metrics").text
    callable_tools = {name for name in re.findall(r"^# TYPE (\S+)", text, re.M) if not name.endswith("_created")}
    manual = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    assert set(re.findall(r"^\| `(\w+:\w+)`", manual, re.M)) == callable_tools
