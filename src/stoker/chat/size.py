"""The limits on a conversation, which are checked before a chat template sees it."""

import json
from collections.abc import Iterable, Iterator

from stoker.chat.attachments import split_at_images
from stoker.chat.conversation import Conversation, Message
from stoker.errors import StokerError

MAX_MESSAGES = 20_000
MAX_TOOLS = 2_048
MAX_SCHEMA_CHARACTERS = 4 * 2**20
MAX_CHARACTERS = 32 * 2**20
MAX_CHARACTERS_WITH_IMAGES = 128 * 2**20
MAX_NAME_CHARACTERS = 1_024
MAX_ARGUMENT_VALUES = 400_000
MAX_CALL_PAIRS = 512 * 512


def characters(message: Message) -> int:
    """Returns the length of a message's text, reasoning and arguments together, with its images' Base64."""
    return len(message.text) + len(message.reasoning) + sum(len(call.arguments) for call in message.calls)


def image_characters(message: Message) -> int:
    return sum(map(len, split_at_images(message.text)[1::2]))


def limited(messages: Iterable[Message], field: str) -> Iterator[Message]:
    """Yields the messages, and raises once they are too many or too long.

    The check runs as they are made, since references to stored items can make them far larger than the request.
    """
    total = in_images = 0
    for count, message in enumerate(messages, 1):
        total, in_images = total + characters(message), in_images + image_characters(message)
        check_limit(f"The number of messages in {field}", count, MAX_MESSAGES)
        check_limit(f"The number of characters in {field}", total - in_images, MAX_CHARACTERS)
        check_limit(f"With its images, the number of characters in {field}", total, MAX_CHARACTERS_WITH_IMAGES)
        yield message


def check_size(conversation: Conversation) -> None:
    """Bounds what a template multiplies: a small request must not make a huge prompt, or take long to render."""
    messages = list(limited(conversation.messages, "messages"))
    calls = [call for message in messages for call in message.calls]
    check_limit("The number of tools", len(conversation.tools), MAX_TOOLS)
    schemas = json.dumps([tool.parameters for tool in conversation.tools if not tool.deferred], ensure_ascii=False)
    check_limit("The number of characters in the schemas of tools", len(schemas), MAX_SCHEMA_CHARACTERS)
    # Some templates repeat a call's name in each result.
    names = [*(tool.name for tool in conversation.tools), *(call.name for call in calls)]
    check_limit("The length of a name in tools or tool calls", max(map(len, names), default=0), MAX_NAME_CHARACTERS)
    # Arguments come as text, and are parsed for the template.
    values = sum(call.arguments.count(mark) for call in calls for mark in ",[{")
    check_limit("The number of commas and brackets in the arguments of tool calls", values, MAX_ARGUMENT_VALUES)
    check_limit("Tool calls times their results, added up over the messages,", _call_pairs(messages), MAX_CALL_PAIRS)
    # A template may write a variable, such as eos_token, after each message.
    repeated = len(messages) * sum(len(text) for text in conversation.variables.values() if isinstance(text, str))
    check_limit("The characters in chat_template_kwargs times the number of messages", repeated, MAX_CHARACTERS)


def check_limit(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise StokerError(f"{what} is over the limit of {limit:,}.")


def _call_pairs(messages: Iterable[Message]) -> int:
    """Counts the comparisons of a template that looks for each result's call among those of the message before."""
    pairs = calls = 0
    for message in messages:
        if message.role == "assistant":
            calls = len(message.calls)
        elif message.role == "tool":
            pairs += calls
    return pairs
