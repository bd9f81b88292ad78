"""A prompt's tokens together with the images that some of them stand for."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stoker.errors import StokerError
from stoker.vision.encoder import Image


class Span(NamedTuple):
    """One run of filler tokens in a prompt."""

    start: int
    end: int
    image: Image
    first_row: int  # of the image's embeddings


class ImagePrompt(list[int]):
    def __init__(self, token_ids: Iterable[int] = (), spans: Sequence[Span] = ()) -> None:
        super().__init__(token_ids)
        self.spans = list(spans)


def with_images(token_ids: list[int], filler: int, images: Sequence[Image]) -> ImagePrompt:
    """Widens each filler in `token_ids` to its whole run. `images` are those whose markup the tokens hold, in order."""
    if token_ids.count(filler) != sum(len(image.layout.runs) for image in images):
        raise StokerError("The chat template writes image tokens of its own, for which there is no image.")
    prompt, done = ImagePrompt(), 0
    for image in images:
        first_row = 0
        for length in image.layout.runs:
            at = token_ids.index(filler, done)
            prompt += token_ids[done:at] + [filler] * length
            prompt.spans.append(Span(len(prompt) - length, len(prompt), image, first_row))
            done, first_row = at + 1, first_row + length
    prompt += token_ids[done:]
    return prompt
