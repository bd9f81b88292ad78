"""The soak's questions with known answers, by which it notices a wrong one.

A random model's likeliest tokens nearly tie, so rounding would change its text. Each answer is therefore forced by a
regex, and what is known is the log-probability of each of its tokens.
"""

import base64
import io
import random
import statistics
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL import Image

from stoker import LLM, Sampling

_QUESTIONS = 48  # together they are several times as long as the KV pool
_ANSWER_TOKENS = 32
_IMAGE_SIZE, IMAGE_TOKENS = (256, 256), 64
# In nats. The median is compared, since rounding can send a token to another expert, and so move its logits far.
TOLERANCE = 0.04


class KnownAnswer(NamedTuple):
    messages: list[dict[str, Any]]
    text: str
    logprobs: list[float]

    def error(self, logprobs: Sequence[float]) -> float:
        return statistics.median(abs(got - known) for got, known in zip(logprobs, self.logprobs, strict=True))


def known_answers(plain: LLM, seed: int, *, with_images: bool) -> list[KnownAnswer]:
    """`plain` answers one question at a time. It should have no expert cache, saved context or drafts."""
    rng, answers = random.Random(seed), []
    for number in range(_QUESTIONS):
        text = "".join(rng.choices(string.ascii_lowercase, k=_ANSWER_TOKENS))
        # Each part has letters of its own, so that attention does not average it away.
        parts = ["".join(rng.choices(rng.sample(string.ascii_letters, 3), k=64)) for _ in range(rng.randrange(2, 8))]
        images = [image_part(rng)] if with_images and number % 2 else []
        question = {"type": "text", "text": "".join(parts) + text}  # so that lookup can draft the answer
        messages = [{"role": "user", "content": [*images, question]}]
        output = plain.chat(messages, Sampling(regex=text, max_tokens=len(text), logprobs=0))
        answers.append(KnownAnswer(messages, text, [each.logprob for each in output.logprobs]))
    return answers


def image_part(rng: random.Random) -> dict[str, Any]:
    """Returns a new picture. All have one size, so that only their pixels tell them apart."""
    Image.frombytes("RGB", (2, 2), rng.randbytes(12)).resize(_IMAGE_SIZE).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
