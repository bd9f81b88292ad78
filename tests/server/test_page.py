"""The page in a real browser. Every test also fails on a console error or on a request to another origin."""

import os
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from stoker import Output, Sampling

pytestmark = pytest.mark.slow

TIMEOUT_MS = 60_000  # reached only by a test that fails
MARKUP = '<img src="/page/none.png" onerror="document.title = 1"><b>bold</b> &amp;'
ALPHAS = """canvas => [...canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data]
    .filter((_, index) => index % 4 == 3)"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        absent = pytest.fail if os.environ.get("CI") else pytest.skip
        absent("needs chromium on PATH: apt-get install chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, serve):  # after `serve`, so that the page closes before its server does
    context, origins, urls, errors = browser.new_context(), [], [], []
    context.set_default_timeout(TIMEOUT_MS)

    def visit(running, expected_error=None):
        def logged(message):
            if message.type == "error" and not (expected_error and expected_error in message.text):
                errors.append(message.text)

        origins.append(str(running.http.base_url.join("/")))
        page = context.new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.on("console", logged)
        page.on("pageerror", errors.append)
        assert "default-src 'none'" in page.goto(origins[-1]).headers["content-security-policy"]
        return page

    yield visit
    context.close()
    assert errors == []
    assert [url for url in urls if not url.startswith(tuple(origins))] == []


class ScriptedEngine:
    """Takes the engine's place, so that a test decides what the model says, and when."""

    def __init__(self, llm, monkeypatch):
        self.deliver, self.prompt, self.cancelled = None, None, False
        self._llm = llm
        monkeypatch.setattr(llm, "submit", self._submit)

    def _submit(self, prompt, sampling, deliver):
        self.deliver, self.prompt = deliver, self._llm.detokenize(prompt)
        return lambda: setattr(self, "cancelled", True)

    def say(self, text, finish_reason=None):
        self.deliver(Output(text=text, token_ids=[1], finish_reason=finish_reason))


def send(page, text):
    """Returns once the response has begun."""
    page.fill("#question", text)
    with page.expect_response("**/v1/chat/completions"):
        page.press("#question", "Enter")


def test_a_chat_with_the_model_shows_in_the_live_figures(visit, serve, tiny_chat_model):
    running = serve(tiny_chat_model, max_model_len=128, num_tokens=256)
    page = visit(running)
    expect(page.locator("#speed .note")).to_have_text("no answer yet")
    expect(page.locator("#kv .note")).to_have_text("of 256 tokens")
    expect(page.get_by_text("--moe-collect-stats")).to_be_visible()
    expect(page.locator("#heat")).to_be_hidden()
    parts = running.llm.status()["memory"]["host"]["parts"]
    shown = page.locator("#memory").evaluate("box => [...box.querySelectorAll('.bar i')].map(i => i.dataset.part)")
    assert shown == sorted(parts, key=parts.get, reverse=True)
    send(page, "Hello")
    expect(page.locator("#turns .assistant")).to_have_text(re.compile(r"\S"))
    expect(page.locator("#speed .note")).to_have_text(re.compile(r"last answer [\d.]+ tok/s"))
    expect(page.locator("#first-token b")).to_have_text(re.compile(r"\d m?s"))
    # The sparkline has risen above zero.
    expect(page.locator("#history")).to_have_attribute("points", re.compile(r",(?!10\b)"))


def test_each_tier_of_saved_context_has_a_row(visit, serve, tiny_model, tmp_path):
    running = serve(tiny_model, num_tokens=192, kv_host_memory="8MiB", kv_store=tmp_path, kv_min_load=0)
    for token in (7, 7, 8, 7):
        running.llm.generate([[token] * 170], Sampling(max_tokens=1))
    rows = visit(running).locator("#context tbody tr")
    expect(rows.locator("th")).to_have_text(["KV pool", "RAM", "Folder"])
    expect(rows.nth(1).locator("td")).to_have_text(["128", "0.4 MiB of 8 MiB", "0.2 MiB", "0.4 MiB"])


def test_the_charts_are_drawn_from_the_servers_data(visit, serve, tiny_model):
    running = serve(tiny_model, moe_collect_stats=True, moe_cache_size=6)
    page = visit(running)
    expect(page.locator("#stats-empty")).to_be_visible()
    running.http.post("/v1/completions", json={"prompt": [1, 2], "max_tokens": 80, "ignore_eos": True, "seed": 1})
    routing = running.llm.decode_routing_stats()
    routes, totals, curve = np.array(routing["routes"]), routing["totals"], routing["miss_curve"]
    expect(page.locator("#misses b")).to_have_text(f"{totals['missing'] / totals['active']:.1%}")

    alphas = np.array(page.locator("#heat").evaluate(ALPHAS)).reshape(3, 8)
    np.testing.assert_allclose(alphas, 255 * routes / routes.max(), atol=1)
    box = page.locator("#heat").bounding_box()
    page.locator("#heat").hover(position={"x": box["width"] * 5.5 / 8, "y": box["height"] * 2.5 / 3})
    expect(page.locator("#heat-note")).to_have_text(f"Layer 2, expert 5: {routes[2, 5]} of 79 tokens.")

    points, today = page.locator("#curve").evaluate("""chart => [
        chart.querySelector("polyline").getAttribute("points"), chart.querySelector("line.today").getAttribute("x1")
    ]""")
    xs, ys = np.array([point.split(",") for point in points.split()], float).T
    sizes, rates = ([point[key] for point in curve] for key in ("slots", "miss_rate"))
    assert (np.corrcoef(xs, sizes)[0, 1], np.corrcoef(ys, rates)[0, 1]) == pytest.approx((1, -1))
    assert float(today) == xs[sizes.index(6)]
    expect(page.locator("#curve text.today")).to_have_text("today: 6")

    page.set_viewport_size({"width": 340, "height": 700})
    expect(page.locator("#curve polyline")).not_to_have_attribute("points", points)
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_a_hot_expert_leaves_the_rare_ones_visible(visit, serve, tiny_model, monkeypatch):
    running = serve(tiny_model, moe_collect_stats=True, moe_cache_size=6)
    running.llm.generate([[1]], Sampling(max_tokens=3, ignore_eos=True))
    skewed = running.llm.decode_routing_stats() | {"routes": [[1000, 0, *[4] * 254]] * 3}
    monkeypatch.setattr(running.llm, "decode_routing_stats", lambda: skewed)
    page = visit(running)
    expect(page.locator("#last-expert")).to_have_text("255")
    hot, unused, rare = page.locator("#heat").evaluate(ALPHAS)[:3]
    assert (hot, unused) == (255, 0)
    assert 40 < rare < 64


def test_an_answer_streams_and_markup_stays_text(visit, serve, tiny_chat_model, monkeypatch):
    monkeypatch.setattr("stoker.server.reply.KEEP_ALIVE_SECONDS", 0.001)
    running = serve(tiny_chat_model, name=MARKUP)
    model, page = ScriptedEngine(running.llm, monkeypatch), visit(running)
    expect(page.locator("#model")).to_have_text(MARKUP)
    send(page, MARKUP)
    model.say(MARKUP)
    expect(page.locator("#turns p:visible")).to_have_text([MARKUP, MARKUP])
    model.say(" 你好", "stop")
    expect(page.locator("#send")).to_be_visible()
    expect(page.locator("#turns .assistant")).to_have_text(f"{MARKUP} 你好")
    assert page.locator("#turns p *, #model *").count() == 0

    model.cancelled = False
    send(page, "And then?")
    assert re.search("你好.*And then", model.prompt, re.S)
    page.click("#stop")
    expect(page.locator("#send")).to_be_visible()
    for _ in range(TIMEOUT_MS // 20):
        if model.cancelled:
            break
        page.wait_for_timeout(20)
    assert model.cancelled
    page.click("#clear")
    send(page, "Afresh")
    assert "你好" not in model.prompt


def test_reasoning_shows_apart_from_the_answer(visit, servers, say):
    running = servers("qwen-xml")
    say(running, "Let me see.\n</think>\n\nBlue.")
    page = visit(running)
    send(page, "Which colour?")
    expect(page.locator("#turns .assistant")).to_have_text("Blue.")
    expect(page.locator("#turns .thought")).to_have_text("Let me see.")


def test_a_refusal_and_a_stopped_engine_are_shown(visit, serve, tiny_chat_model):
    running = serve(tiny_chat_model)
    page = visit(running, expected_error="status of 400")
    send(page, "word " * 600)
    expect(page.locator("#turns .error")).to_contain_text("512")
    running.llm.close()
    expect(page.locator("#problem")).to_have_text("The model has been closed.")


def test_the_page_asks_for_the_key(visit, serve, tiny_chat_model):
    page = visit(serve(tiny_chat_model, api_key="clé", max_model_len=128), expected_error="status of 401")
    expect(page.locator("#unlock")).to_be_visible()
    expect(page.locator("#wrong-key")).to_be_hidden()
    page.fill("#key", "wrong")
    page.press("#key", "Enter")
    expect(page.locator("#wrong-key")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()
    page.fill("#key", "clé")
    page.press("#key", "Enter")
    expect(page.locator("#model")).to_have_text("tiny")
    page.reload()
    send(page, "Hello")
    expect(page.locator("#turns .assistant")).to_have_text(re.compile(r"\S"))
