"""What screenshots cost workload A on 8 GiB, with a random tower. Each is compared with text of as many tokens.

A time runs from a conversation with Base64 in it to the first token, so it leaves out only HTTP and JSON. The GPU's
memory is the driver's count, so it needs an NVIDIA GPU that nothing else is using.
"""

import io
import random
import shutil
import statistics
import string
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image, ImageDraw
from tokenizers import AddedToken, pre_tokenizers
from transformers import GPT2Tokenizer

from benchmarks.common import Figures
from benchmarks.memory.gpu import QUERY_USED_MIB
from benchmarks.speed.engines import A, Answer, Session
from benchmarks.workloads.inputs import existing_input
from stoker import Output
from stoker.bench.protocol import Bench
from stoker.chat.attachments import image_text
from stoker.chat.conversation import Conversation, Message
from stoker.chat.format import ChatFormat
from stoker.chat.grammar.spec import AnswerConstraints
from stoker.engine.group import Group, SharedPrompt
from stoker.engine.prompt_images import PromptImages
from stoker.vision.prompt import ImagePrompt
from stoker.vision.qwen import QwenTower

# Both the text and the images fill this KV pool, so that the cache has the same slots in both runs of decode.
_WORKLOAD = A.with_options(
    gpu_memory="8GiB", moe_cache_rate=None, num_tokens=24576, max_running_requests=None, kv_host_memory=0
)
_SCREEN, _LARGEST = (1920, 1080), (2048, 2048)
_HISTORY = 10  # screenshots that a turn repeats
_DECODE_TOKENS = 192
_TURN_MARKERS = "<|im_start|>", "<|im_end|>"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def screenshots(session: Session) -> Iterator[Figures]:
    with TemporaryDirectory() as folder:
        config = _write_model(existing_input(session.folder, A.config), Path(folder))
        with session.start(replace(_WORKLOAD, config=str(config))) as bench:
            yield from _measure(session, _Chat(bench))


def _measure(session: Session, chat: "_Chat") -> Iterator[Figures]:
    [first, *shots] = _screenshots(_SCREEN, session.shrink, 1 + _HISTORY + session.repeats)
    tokens = len(chat.prompt([Message("user", first)])) - len(chat.prompt([Message("user", "")]))
    texts = ["".join(random.choices(string.ascii_lowercase, k=tokens)) for _ in shots]
    chat.ask([Message("user", texts[0][::-1])])  # is not timed

    text_ms, text_peak = _first_token_ms(chat, texts[_HISTORY:]), list[int]()
    with _gpu_samples(session, text_peak):
        text_history = chat.ask_about(texts[:_HISTORY])
    text_turn, before = _later_turns(session, chat, text_history), _decode(session, chat.bench)

    image_peak: list[int] = []
    with _gpu_samples(session, image_peak):
        loading_ms = _first_token_ms(chat, [first])
        largest_ms = _first_token_ms(chat, _screenshots(_LARGEST, session.shrink, 1))
    image_ms = _first_token_ms(chat, shots[_HISTORY:])
    yield {
        "image_tokens": tokens,
        "image_ttft_ms": image_ms,
        "text_ttft_ms": text_ms,
        "added_ms": round(image_ms - text_ms, 1),
        "first_image_ttft_ms": loading_ms,
        "largest_image_ttft_ms": largest_ms,
    }
    with _gpu_samples(session, image_peak):
        image_history = chat.ask_about(shots[:_HISTORY])
    image_turn = _later_turns(session, chat, image_history)
    added_ms = round(image_turn["ttft_ms"] - text_turn["ttft_ms"], 1)
    yield {"repeated_images": _HISTORY, "image_turn": image_turn, "text_turn": text_turn, "added_ms": added_ms}
    after = _decode(session, chat.bench)
    yield {"decode_before": before, "decode_after": after, "of_before": round(after["tok_s"] / before["tok_s"], 3)}
    yield {
        "peak_mib": max(image_peak, default=None),
        "text_peak_mib": max(text_peak, default=None),
        "limit_mib": int(_WORKLOAD.options.gpu_memory or 0) >> 20,
    }


class _Chat:
    """Takes conversations to the engine as the server does."""

    def __init__(self, bench: Bench) -> None:
        if not bench.engine.images:
            raise SystemExit(f"{A.config} has no vision_config. `python -m benchmarks inputs` writes one that has.")
        self.bench, self._encoder = bench, bench.engine.images
        self._format = ChatFormat(bench.engine.tokenizer, images=self._encoder)

    def prompt(self, messages: Sequence[Message]) -> SharedPrompt:
        context = self.bench.engine.plan.max_model_len
        ids = self._format.prepare(Conversation(messages), AnswerConstraints(), context).prompt
        images = PromptImages(ids.spans, self._encoder) if isinstance(ids, ImagePrompt) else None
        return SharedPrompt(ids, Group(), frozenset(), images)

    def ask(self, messages: Sequence[Message], tokens: int = 1) -> tuple[list[float], Output]:
        """Returns the seconds until each token, and the answer."""
        began = time.perf_counter()
        answer = Answer(self.bench, self.prompt(messages), tokens)
        output = answer.wait()
        return [answer.sent_at - began + stamp for stamp in answer.stamps], output

    def ask_about(self, contents: Sequence[str]) -> list[Message]:
        """Sends a conversation with a turn for each of the `contents`, and returns it."""
        messages = [message for each in contents for message in (Message("user", each), Message("assistant", "Seen."))]
        self.ask(messages := [*messages, Message("user", "And now?")])
        return messages


def _first_token_ms(chat: _Chat, contents: Sequence[str]) -> float:
    """Returns the median over new prompts, each of which comes straight after decode."""
    seconds = []
    for content in contents:
        chat.bench.run([0], 1, 16)
        seconds.append(chat.ask([Message("user", content)])[0][0])
    return round(1000 * statistics.median(seconds), 1)


def _later_turns(session: Session, chat: _Chat, history: list[Message]) -> Figures:
    """Returns the median time of turns that each repeat the whole history, and the last one's speed of decode."""
    seconds = []
    for turns_left in reversed(range(session.repeats)):
        history = [*history, Message("assistant", "Nothing has changed."), Message("user", "And now?")]
        stamps, output = chat.ask(history, 1 if turns_left else session.tokens(_DECODE_TOKENS // 2))
        seconds.append(stamps[0])
    timed = stamps[len(stamps) // 4 :]
    return {
        "ttft_ms": round(1000 * statistics.median(seconds), 1),
        "prompt_tokens": output.prompt_tokens,
        "cached_tokens": output.cached_tokens,
        "tok_s": round((len(timed) - 1) / (timed[-1] - timed[0]), 1),
    }


def _decode(session: Session, bench: Bench) -> Figures:
    bench.decode(1, session.tokens(_DECODE_TOKENS))  # fills the cache
    tok_s, _ = bench.decode(1, session.tokens(_DECODE_TOKENS))
    return {"tok_s": round(tok_s, 1), "expert_slots": bench.engine.model_runner.resizer.occupancy.slots}


@contextmanager
def _gpu_samples(session: Session, used_mib: list[int]) -> Iterator[None]:
    """Adds the GPU's used memory to the list every 5 ms. That slows the driver, so the targets are timed without it."""
    if session.device.vendor != "nvidia":
        yield
        return
    watcher = subprocess.Popen([*QUERY_USED_MIB, "--loop-ms=5"], stdout=subprocess.PIPE)
    try:
        yield
    finally:
        watcher.terminate()
        used_mib += map(int, watcher.communicate()[0].split())
    used_mib.append(int(subprocess.check_output(QUERY_USED_MIB)))


def _screenshots(size: tuple[int, int], shrink: int, count: int) -> list[str]:
    """Returns screens full of small text, as PNG files in a message's text. They differ in a few pixels."""
    screen = Image.new("RGB", (int(size[0] / shrink**0.5), int(size[1] / shrink**0.5)), "white")
    draw, shots = ImageDraw.Draw(screen), []
    for top in range(0, screen.height, 16):
        line = "".join(random.choices(string.ascii_letters + " " * 10, k=screen.width // 8))
        draw.text((4, top), line, fill=tuple(random.choices(range(160), k=3)))
    for index in range(count):
        draw.point((index, 0), "black")
        screen.save(file := io.BytesIO(), "PNG", compress_level=3)
        shots.append(image_text(file.getvalue()))
    return shots


def _write_model(config: Path, folder: Path) -> Path:
    """Puts a tokenizer beside the config, with a token for each byte and those that write an image into a prompt."""
    tokenizer = GPT2Tokenizer({byte: id_ for id_, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    added = *_TURN_MARKERS, *QwenTower.markers, QwenTower.filler
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in added])
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    return Path(shutil.copy(config, folder / "config.json"))
