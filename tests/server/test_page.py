"""The page in a real browser. Every test also fails on a console error or on a request to another origin."""

import os
import re
import shutil
import threading

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from stoker import Output, Sampling
from stoker.engine.request import Request
from stoker.errors import EngineError
from tests.support.models.checkpoints import save_tiny
from tests.support.models.seeing import base64_of, picture

pytestmark = pytest.mark.slow

TIMEOUT_MS = 60_000  # reached only by a test that fails
MARKUP = '<img src="/page/none.png" onerror="document.title = 1"><b>bold</b> &amp;'
FUNCTION = "def add(a, b):\n\tif a:\n        return a + b  # " + "long " * 60 + "line"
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


@pytest.fixture
def scripted(running, visit, monkeypatch):
    """A page, and the engine behind it."""
    return ScriptedEngine(running.llm, monkeypatch), visit(running, expected_error="net::ERR_CONNECTION_REFUSED")


def finish(model, page, text, finish_reason="stop"):
    model.say(text, finish_reason)
    expect(page.locator("#send")).to_be_visible()


GIVE_FILE = """async (box, [how, data, type]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], "a", { type }));
    const settings = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
    box.dispatchEvent(how == "paste" ? new ClipboardEvent(how, settings) : new DragEvent(how, settings));
}"""


def give(page, how, image, media_type="image/png"):
    page.locator("#question").evaluate(GIVE_FILE, [how, base64_of(image), media_type])


def test_pasted_and_dropped_images_reach_the_model(visit, serve, seeing_models, monkeypatch):
    running = serve(seeing_models("qwen3_5_moe"))
    model, page = ScriptedEngine(running.llm, monkeypatch), visit(running)
    for count, (how, size) in enumerate([("paste", 16), ("drop", 24), ("drop", 32)], 1):
        give(page, how, picture(size, size))
        expect(page.locator("#attached img")).to_have_count(count)
    page.locator("#attached button").nth(1).click()
    give(page, "drop", b"%PDF", "application/pdf")
    expect(page.locator("#unsent")).to_contain_text("not an image")
    send(page, "Compare")
    assert [len(run) // len("<|image_pad|>") for run in re.findall(r"(?:<\|image_pad\|>)+", model.prompt)] == [4, 16]
    finish(model, page, "</think>Both are squares.")
    page.reload()
    expect(page.locator("#turns img")).to_have_count(2)
    expect(page.locator("#attached img")).to_have_count(0)


def test_the_page_says_that_a_model_cannot_see(scripted):
    _, page = scripted
    give(page, "paste", picture(16, 16))
    expect(page.locator("#unsent")).to_contain_text("cannot see")
    expect(page.locator("#attached img")).to_have_count(0)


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


def test_a_dense_model_shows_nothing_about_experts(visit, serve, tmp_path):
    page = visit(serve(save_tiny(tmp_path, "llama")))
    expect(page.locator("#backend")).to_have_text("dense model, on the CPU")
    assert "expert" not in page.locator("body").inner_text().lower()


def test_each_tier_of_saved_context_has_a_row(visit, serve, tiny_model, tmp_path):
    running = serve(tiny_model, num_tokens=192, kv_host_memory="8MiB", kv_store=tmp_path, kv_min_load=0)
    for token in (7, 7, 8, 7):
        running.llm.generate([[token] * 170], Sampling(max_tokens=1))
    page = visit(running)
    rows = page.locator("#context tbody tr")
    expect(rows.locator("th")).to_have_text(["KV pool", "RAM", "Folder"])
    expect(rows.nth(1).locator("td")).to_have_text(["128", "0.4 MiB of 8 MiB", "0.2 MiB", "0.4 MiB"])
    page.set_viewport_size({"width": 340, "height": 700})
    lines = page.locator("#context thead th").evaluate_all("""cells => cells.map(cell => {
        const text = new Range();
        text.selectNodeContents(cell);
        return text.getClientRects().length - cell.textContent.split(" ").length;
    })""")
    assert max(lines) <= 0  # no heading has more lines than words
    assert page.evaluate("document.documentElement.scrollWidth") == 340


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
    expect(page.locator("#curve text.today")).to_have_text(f"today: 6, {6 * routing['expert_bytes'] / 2**20:.1f} MiB")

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


def test_the_busiest_of_512_experts_are_listed_and_the_keyboard_reads_any(visit, serve, tmp_path):
    model = save_tiny(tmp_path, "qwen3_moe", num_experts=512, num_hidden_layers=2, moe_intermediate_size=32)
    running = serve(model, moe_collect_stats=True, moe_cache_size=64)
    running.llm.generate([[1]], Sampling(max_tokens=40, ignore_eos=True, seed=1))
    routes = np.array(running.llm.decode_routing_stats()["routes"])
    cells = [divmod(int(index), 512) for index in np.argsort(-routes.ravel(), kind="stable")[:10]]
    page = visit(running)
    page.set_viewport_size({"width": 390, "height": 700})
    expect(page.locator("#busiest tbody th")).to_have_text([f"Layer {at}, expert {expert}" for at, expert in cells])
    shares = [float(text.rstrip("%")) for text in page.locator("#busiest td").all_inner_texts()]
    assert shares == pytest.approx([100 * routes[cell] / 40 for cell in cells], abs=0.51)
    assert page.locator("#heat").bounding_box()["width"] >= 512
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for key in ("ArrowUp", "ArrowUp", "ArrowDown", "Shift+ArrowRight"):  # the first press goes to the busiest
        page.press("#heat", key)
    expert = min(cells[0][1] + 10, 511)
    expect(page.locator("#heat-note")).to_have_text(f"Layer 1, expert {expert}: {routes[1, expert]} of 40 tokens.")


def test_an_answer_streams_and_markup_stays_text(visit, serve, tiny_chat_model, monkeypatch):
    monkeypatch.setattr("stoker.server.reply.KEEP_ALIVE_SECONDS", 0.001)
    running = serve(tiny_chat_model, name=MARKUP)
    model, page = ScriptedEngine(running.llm, monkeypatch), visit(running)
    expect(page.locator("#model")).to_have_text(MARKUP)
    send(page, MARKUP)
    model.say(MARKUP)
    expect(page.locator("#turns p:visible")).to_have_text([MARKUP, MARKUP.replace("&amp;", "&")])
    model.say(" 你好", "stop")
    expect(page.locator("#send")).to_be_visible()
    expect(page.locator("#turns .assistant")).to_have_text(f"{MARKUP.replace('&amp;', '&')} 你好")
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


def test_markdown_is_shown_and_its_links_and_images_stay_text(scripted):
    model, page = scripted
    inert = "![a](/page/none.png) [b](javascript:alert(1)) <http://localhost/c> <script>alert(1)</script> List<int>"
    send(page, "Code, please")
    model.say(f"# Sum\n\n3. **One** `<b>`\n\n| n |\n|--:|\n| 7 |\n\n{inert}\n\n[1]: /page/none.js\n\n```py\n{FUNCTION}")
    answer = page.locator(".assistant")
    expect(answer.locator("pre")).to_be_visible()  # though its fence is still open
    heading = answer.locator("h3").element_handle()
    finish(model, page, "\n```\nif a:\n    b()")
    assert heading.evaluate("heading => heading.isConnected")  # so a selection outlasts the stream
    assert answer.locator("pre").text_content() == FUNCTION
    assert answer.locator("pre").evaluate("pre => pre.scrollWidth > pre.clientWidth")
    expect(answer.locator("pre")).to_have_css("font-family", re.compile("monospace"))
    expect(answer.locator("ol[start='3'] :is(strong, code)")).to_have_text(["One", "<b>"])
    expect(answer.locator("td")).to_have_css("text-align", "right")
    expect(answer.locator("> p")).to_have_text([inert, "[1]: /page/none.js", "if a: b()"])
    assert answer.locator("> p").last.inner_text() == "if a:\n    b()"
    assert answer.locator("> p *").count() == 0


def test_pasted_lines_are_kept_and_shift_enter_adds_one(scripted):
    model, page = scripted
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("text => navigator.clipboard.writeText(text)", f"  {FUNCTION}")
    page.press("#question", "Control+V")
    page.press("#question", "Shift+Enter")
    page.keyboard.type("Why?")
    with page.expect_response("**/v1/chat/completions"):
        page.keyboard.press("Enter")
    assert f"  {FUNCTION}\nWhy?" in model.prompt
    assert page.locator(".user").inner_text() == f"  {FUNCTION}\nWhy?"
    finish(model, page, "```\nx = 1\n```")
    page.click(".code button")
    expect(page.locator(".code button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "x = 1"


def test_the_model_gets_what_is_shown_and_the_focus_returns_to_the_box(scripted):
    model, page = scripted
    page.fill("#question", "First")
    with page.expect_response("**/v1/chat/completions"):
        page.dblclick("#send")
    finish(model, page, "One.")
    expect(page.locator(".turn")).to_have_text([re.compile("First.*One.$")])
    page.fill("#question", "Second")
    with page.expect_response("**/v1/chat/completions"):
        page.press("#send", "Enter")
    expect(page.locator("#question")).to_be_focused()
    page.keyboard.type("Third")
    page.press("#stop", "Enter")  # before the first word
    expect(page.locator("#question")).to_have_value("Second\n\nThird")
    expect(page.locator("#question")).to_be_focused()
    expect(page.locator(".user")).to_have_text(["First"])
    send(page, "Fourth")
    assert re.findall("First|One|Second|Third|Fourth", model.prompt) == ["First", "One", "Fourth"]


def test_an_unfinished_answer_is_marked_and_can_go_on(scripted):
    model, page = scripted

    def press(button):
        with page.expect_response("**/v1/chat/completions"):
            page.click(button)

    send(page, "Count")
    model.say("One,")
    expect(page.locator(".assistant")).to_have_text("One,")
    page.click("#stop")
    expect(page.locator(".mark")).to_have_text("Stopped.")
    press("#continue")
    assert model.prompt.endswith("One,")
    finish(model, page, " two,", "length")
    expect(page.locator(".assistant")).to_have_text("One, two,")
    expect(page.locator(".mark")).to_contain_text("limit for one answer")
    press("#again")
    assert "One" not in model.prompt
    model.say("Uno")
    model.deliver(EngineError("It broke."))
    expect(page.locator(".mark")).to_have_text("The answer broke off. It broke.")
    press("#continue")
    finish(model, page, ", dos.")
    expect(page.locator(".turn:visible")).to_have_text([re.compile("Count.*Uno, dos.$")])
    expect(page.locator("#unfinished")).to_be_hidden()


def test_an_answer_that_fills_the_context_says_so(visit, running, say):
    say(running, "word " * 600)
    page = visit(running)
    send(page, "Go on and on")
    expect(page.locator(".mark")).to_contain_text("the context is full. Clear the chat")
    expect(page.locator("#unfinished")).to_be_hidden()


def test_a_server_that_is_down_and_a_reload_lose_nothing(scripted):
    model, page = scripted
    send(page, "First")
    finish(model, page, "**One.**")
    page.route("**/v1/chat/completions", lambda route: route.abort("connectionrefused"), times=1)
    page.fill("#question", "Second")
    page.press("#question", "Enter")
    expect(page.locator("#unsent p")).to_have_text("The server is not answering.")
    expect(page.locator("#question")).to_have_value("Second")
    with page.expect_response("**/v1/chat/completions"):
        page.click("#retry")
    model.say("Two")
    expect(page.locator(".assistant")).to_have_text(["One.", "Two"])
    page.fill("#question", "Thi")
    page.reload()
    expect(page.locator("#turns p:visible")).to_have_text(["First", "One.", "Second", "Two", "Stopped."])
    expect(page.locator("#question")).to_have_value("Thi")
    send(page, "Third")
    assert re.search(r"First.*\*\*One\.\*\*.*Second.*Two.*Third", model.prompt, re.S)


def test_a_server_that_hangs_is_not_answering(visit, running, monkeypatch):
    page, resumed, status = visit(running), threading.Event(), running.llm.status
    expect(page.locator("#requests b")).to_have_text("0")
    monkeypatch.setattr(running.llm, "status", lambda: resumed.wait() and status())
    try:
        expect(page.locator("#speed b")).to_have_text("Not answering")
        expect(page.locator("#requests b")).not_to_have_text("0")
    finally:
        resumed.set()
    expect(page.locator("#speed b")).to_have_text("0.0 tok/s")
    expect(page.locator("#problem")).to_be_hidden()


def test_reasoning_shows_apart_from_the_answer(visit, servers, say):
    running = servers("qwen-xml")
    say(running, "Let me see.\n</think>\n\nBlue.")
    page = visit(running)
    send(page, "Which colour?")
    expect(page.locator("#turns .assistant")).to_have_text("Blue.")
    expect(page.locator("#turns .thought")).to_be_hidden()
    page.click("#turns summary")
    assert page.locator("#turns .thought").inner_text() == "Let me see."


def test_a_refusal_and_a_stopped_engine_are_shown(visit, serve, tiny_chat_model):
    running = serve(tiny_chat_model)
    page = visit(running, expected_error="status of 400")
    send(page, "word " * 600)
    expect(page.locator("#unsent .error")).to_contain_text("512")
    expect(page.locator("#question")).to_have_value(("word " * 600).strip())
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


def test_the_key_form_goes_when_the_server_needs_no_key_any_more(visit, serve, running, tiny_model):
    page = visit(serve(tiny_model, api_key="secret"), expected_error="status of 401")
    page.fill("#key", "wrong")
    page.press("#key", "Enter")
    expect(page.locator("#wrong-key")).to_be_visible()
    restarted = running.http.get("/page/figures").json()
    page.route("**/page/figures", lambda route: route.fulfill(json=restarted))
    expect(page.locator("#unlock")).to_be_hidden()
    expect(page.locator("main")).to_be_visible()


def test_recent_requests_show_a_prompts_progress_and_then_its_figures(visit, serve, tiny_chat_model, monkeypatch):
    running, report, go_on = serve(tiny_chat_model, max_step_tokens=32), Request.report_progress, threading.Event()
    monkeypatch.setattr(Request, "report_progress", lambda it, done: (report(it, done), done == 64 and go_on.wait(240)))
    page, body = visit(running), {"prompt": [11] * 100, "max_tokens": 3, "ignore_eos": True, "stream": True}
    running.http.post("/v1/completions", json=body | {"temperature": -1})
    with running.http.stream("POST", "/v1/completions", json=body) as stream:
        try:
            expect(page.locator("#recent progress")).to_have_attribute("value", "64")
            expect(page.locator("#recent tbody tr").first).to_contain_text("64%")
        finally:
            go_on.set()
        stream.read()
    speed = re.compile(r"^[\d.]+$")
    cells = page.locator("#recent tbody tr").first.locator("td")
    expect(cells).to_have_text([re.compile(r"\d"), "200 length", "100", "0", speed, "3", speed])
    expect(page.locator("#recent .note").last).to_contain_text("temperature must be")
