"""The interactive chat: reads each message with a line editor, and runs the commands among them."""

import re
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_state_path
from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output

from stoker.cli.terminal.conversation import TerminalChat
from stoker.cli.terminal.remote import ServerContextLengthError
from stoker.cli.terminal.screen import note
from stoker.errors import ContextLengthError, StokerError

_HELP = """\
Enter               Sends the message. Pasted lines are one message.
Alt+Enter           Starts a new line, as does a \\ before Enter.
Up, Down, Ctrl-R    Recall or search earlier messages.
Ctrl-C              Stops an answer, or clears what you have typed.
/clear              Forgets the conversation.
/exit, Ctrl-D       Leaves. So do /quit and /bye.
/help               Shows this list."""
_COMMAND = re.compile(r"/[a-z?]+")  # only alone, so that a message may begin with a path


def chat_in_terminal(conversation: TerminalChat, keeps_history: bool) -> None:
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation="  ",
        input_processors=[TabsProcessor(char1=" ", char2=" ")],
        key_bindings=_key_bindings(),
        history=_PrivateHistory(user_state_path("stoker") / "history") if keeps_history else InMemoryHistory(),
        enable_suspend=True,
        output=create_output(sys.stderr),
    )
    note("Type a message, or /help. Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        message = _read(session)
        match command := message.strip().lower():
            case "/exit" | "/quit" | "/bye":
                return
            case "/help" | "/?":
                note(_HELP)
            case "/clear":
                conversation.clear()
                note("The conversation is forgotten.")
            case _ if _COMMAND.fullmatch(command):
                note(f"There is no command {command}. /help lists them.")
            case _ if command:
                _answer(conversation, message)


def _read(session: PromptSession[str]) -> str:
    try:
        return re.sub(r"\A\s*\n", "", session.prompt()).rstrip()  # the first line keeps its indentation
    except EOFError:
        return "/exit"
    except KeyboardInterrupt:
        note("Ctrl-D or /exit leaves.")
        return ""


def _answer(conversation: TerminalChat, message: str) -> None:
    try:
        with _keys_held_back():
            conversation.answer(message)
    except KeyboardInterrupt:
        note("Stopped. The model will not see this turn, and Up brings your message back.")
    except (ContextLengthError, ServerContextLengthError) as error:
        note(f"{error} /clear starts a new conversation.")
    except StokerError as error:
        note(str(error))
    note("")


@contextmanager
def _keys_held_back() -> Iterator[None]:
    """Keeps what is typed during an answer for the next prompt, and off the screen. Ctrl-C still interrupts."""
    usual = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


def _key_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter", filter=has_focus(DEFAULT_BUFFER))
    @bindings.add("c-j", filter=has_focus(DEFAULT_BUFFER))
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _is_within_a_paste(event) and not _COMMAND.fullmatch(buffer.text):
            buffer.insert_text("\n")
        elif buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    def start_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("tab")
    def indent(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    @bindings.add("c-c", filter=has_focus(DEFAULT_BUFFER) & Condition(lambda: bool(get_app().current_buffer.text)))
    def clear(event: KeyPressEvent) -> None:
        event.current_buffer.reset()

    return bindings


def _is_within_a_paste(event: KeyPressEvent) -> bool:
    """Whether more text came together with this Enter.

    Most terminals mark a paste, and then its line ends never get here. None does while an answer is being printed.
    """
    keys = event.app.key_processor
    keys.feed_multiple(event.app.input.read_keys())
    waiting = keys.input_queue
    if event.data == "\r" and waiting and waiting[0].data == "\n":  # the two are one line end
        waiting.popleft()
    return any(not isinstance(each.key, Keys) for each in waiting)


class _PrivateHistory(FileHistory):
    """Keeps messages in a file that only its owner can read. The chat goes on if the file cannot be used."""

    def load_history_strings(self) -> Iterator[str]:
        with suppress(OSError):
            yield from super().load_history_strings()

    def store_string(self, string: str) -> None:
        path = Path(str(self.filename))
        with suppress(OSError, UnicodeError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            super().store_string(string)
