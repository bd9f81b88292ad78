"""Takes a conversation's images past the chat template, and into the prompt.

The template sees a short mark in each image's place, as part of the text. So an image works in a tool's result too,
where many templates have no place for one.
"""

import io
import logging
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import PIL.Image

from stoker.chat.attachments import attachment_note, image_in, split_at_images, unreadable_image_note
from stoker.chat.cancellation import stop_if_cancelled
from stoker.chat.control import as_control_tokens
from stoker.chat.conversation import Conversation, Message
from stoker.chat.template import Messages
from stoker.chat.tokenizer import Tokenizer
from stoker.errors import ContextLengthError, ImageError, StokerError
from stoker.vision.encoder import Image, ImageEncoder
from stoker.vision.pixels import upright_rgb
from stoker.vision.prompt import with_images

log = logging.getLogger("stoker")

MAX_IMAGES = 128
_DROPPED_TOGETHER = 32  # beyond the limit the oldest go in groups, so that most turns still keep their prefix
_MARK = secrets.token_hex(16)
_CANNOT_SEE = "An image is left out of a prompt, since this model has no vision tower. The model is told so."


class ImageMarks:
    """The images of one prompt. Mark them, render the template, and then call `encode`."""

    def __init__(self, tokenizer: Tokenizer, encoder: ImageEncoder | None, context: int) -> None:
        self._tokenizer, self._encoder, self._context = tokenizer, encoder, context
        self._images: list[Image] = []
        self._tokens = 0

    def in_conversation(self, conversation: Conversation) -> Conversation:
        """Replaces each image by its mark, or by a note if it cannot be read.

        Only an image in the user's last message is refused, and only without tools. Every client sends its history
        again, and agents send even a refused message again, so any other refusal would end the conversation for good.
        """
        messages = list(conversation.messages)
        pieces = [split_at_images(message.text) for message in messages]
        to_drop = _oldest_to_drop([len(parts) // 2 for parts in pieces])
        answered = max((at for at, message in enumerate(messages) if message.role == "assistant"), default=-1)
        for at, (message, parts) in enumerate(zip(messages, pieces, strict=True)):
            if len(thoughts := split_at_images(message.reasoning)) > 1:
                messages[at] = message = replace(message, reasoning=attachment_note("image").join(thoughts[::2]))
            if len(parts) > 1:
                may_refuse = at == len(messages) - 1 and message.role == "user" and not conversation.tools
                messages[at] = self._in_message(message, parts, to_drop, may_refuse, is_new=at > answered)
                to_drop -= len(parts) // 2
        return replace(conversation, messages=messages)

    def in_template_messages(self, messages: Messages) -> Messages:
        """Does the same for the messages that `LLM` takes. Its caller can mend an image, so a bad one is refused."""

        def marked(part: Any) -> Any:
            if (given := image_in(part)) is None:
                return part
            if not self._encoder:
                log.warning(_CANNOT_SEE)
                return {"type": "text", "text": attachment_note("image")}
            try:
                return {"type": "text", "text": self._mark(self._encoder.check(_data_of(given)))}
            except ImageError as error:
                raise StokerError(f"Image {len(self._images) + 1} cannot be read. {error}.") from None

        def with_marks(message: Any) -> Any:
            content = message.get("content") if isinstance(message, Mapping) else None
            if not isinstance(content, list | tuple) or all(image_in(part) is None for part in content):
                return message
            parts = list(map(marked, content))
            if not self._encoder and all(isinstance(part, Mapping) and "text" in part for part in parts):
                return {**message, "content": "\n".join(str(part["text"]) for part in parts)}  # it may know no parts
            return {**message, "content": parts}

        return list(map(with_marks, messages))

    def written(self, prompt: str) -> tuple[str, list[Image]]:
        """Replaces the marks in a rendered prompt by the family's markup. Also returns the images that it shows."""
        if not self._encoder or not self._images:
            return prompt, []
        shown: list[Image] = []

        def markup(mark: re.Match[str]) -> str:
            shown.append(self._images[int(mark[1])])
            return as_control_tokens(shown[-1].layout.markup)

        return re.sub(rf"(?:{self._encoder.tower.absorbed})?{_MARK}(\d+){_MARK}", markup, prompt), shown

    def encode(self, prompt: str) -> list[int]:
        """Tokenizes a rendered prompt. If it has images, the result is an `ImagePrompt`."""
        text, shown = self.written(prompt)
        ids = self._tokenizer.encode_rendered(text, self._context)
        if not self._encoder or not shown:
            return ids
        [filler] = self._tokenizer.ids_of([self._encoder.tower.filler])
        return with_images(ids, filler, shown)

    def _in_message(
        self, message: Message, parts: Sequence[str], to_drop: int, may_refuse: bool, is_new: bool
    ) -> Message:
        """Only what is new since the last answer is logged, or each later turn would log it again."""
        if not self._encoder:
            if is_new:
                log.warning(_CANNOT_SEE)
            return replace(message, text=attachment_note("image").join(parts[::2]))
        texts, reasons = [parts[0]], set()
        for number, (data, after) in enumerate(zip(parts[1::2], parts[2::2], strict=True), 1):
            stop_if_cancelled()
            try:
                if number <= to_drop:
                    raise ImageError(f"A conversation can show only {MAX_IMAGES} images")
                mark = self._mark(self._encoder.check(data))
                # The APIs join parts with a line end, which the models were not trained with beside an image.
                texts[-1:] = texts[-1].removesuffix("\n"), mark, after.removeprefix("\n")
            except ImageError as error:
                if may_refuse:
                    raise StokerError(f"Image {number} of the last message cannot be read. {error}.") from None
                reasons.add(str(error))
                texts += unreadable_image_note(str(error)), after
        for reason in sorted(reasons) if is_new else ():
            log.warning("An image is left out of a prompt, and the model is told so. %s.", reason)
        return replace(message, text="".join(texts))

    def _mark(self, image: Image) -> str:
        self._tokens += sum(image.layout.runs)
        if self._tokens >= self._context:  # the rest need not be decoded
            raise ContextLengthError(self._tokens, self._context, at_least=True)
        self._images.append(image)
        return f"{_MARK}{len(self._images) - 1}{_MARK}"


def _oldest_to_drop(counts: Sequence[int]) -> int:
    """`counts` has each message's images. Those of the last message go only if they are too many by themselves."""
    excess = max(0, sum(counts) - MAX_IMAGES)
    return max(excess, min(excess + -excess % _DROPPED_TOGETHER, sum(counts[:-1])))


def _data_of(given: Any) -> str | bytes:
    """Only a `Path` is opened, and never a string, which may have come from a program's own client."""
    if isinstance(given, PIL.Image.Image):
        upright_rgb(given).save(file := io.BytesIO(), "BMP")
        return file.getvalue()
    if isinstance(given, os.PathLike):
        try:
            return Path(given).read_bytes()
        except OSError as error:
            raise ImageError(f"{given}: {error.strerror}") from None
    if not isinstance(given, str | bytes):
        raise ImageError("Give a Path, a PIL image, a file's bytes or a data URL")
    return given
