"""How a message's text holds an image, and the notes that stand for what the model cannot see.

An image lies in the text at its place, between two copies of a secret random string that no client can write. So
whatever joins, moves or stores messages keeps their images. `images.py` takes them out before a template sees them.
"""

import base64
import secrets
from typing import Any

_FENCE = secrets.token_hex(16)
_IMAGE_TYPES = "image", "image_url", "input_image"


def image_text(data: str | bytes) -> str:
    """Returns the text that holds an image, given its file, its Base64 or its URL."""
    return _FENCE + (data if isinstance(data, str) else base64.b64encode(data).decode()) + _FENCE


def split_at_images(text: str) -> list[str]:
    """Returns the text before the first image, that image's data, the text after it, and so on."""
    return text.split(_FENCE)


def image_in(part: Any) -> Any:
    """Returns what a content part of any API gives as its image, which is "" if nothing, or None for other parts."""
    if not isinstance(part, dict) or part.get("type") not in _IMAGE_TYPES:
        return None
    holders = [part, *(part[key] for key in ("source", "image_url") if isinstance(part.get(key), dict))]
    given = (holder.get(key) for holder in holders for key in ("data", "url", "image_url", "image", "path"))
    return next((value for value in given if value is not None and not isinstance(value, dict)), "")


def attachment_note(what: str) -> str:
    """Returns the note that the model reads in place of an attachment that it cannot read."""
    return f"[An attachment ({what[:200]}) is left out here. You read only text, so you cannot see it.]"


def unreadable_image_note(reason: str) -> str:
    return f"[An image is left out here, so you cannot see it. {reason}.]"
