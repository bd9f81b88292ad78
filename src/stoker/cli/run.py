"""`stoker run`: answers a prompt, or chats in the terminal."""

import io
import select
import stat
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from stoker.chat.defaults import ChatDefaults, SamplingDefaults
from stoker.cli.engine_flags import ModelArgument, ModelFlag, pick_model, with_engine_flags
from stoker.errors import StokerError
from stoker.options import Options
from stoker.sampling import Sampling

_PIPE_WAIT_SECONDS = 1.0


@with_engine_flags
def run(
    options: Options,
    chat: ChatDefaults,
    sampling: SamplingDefaults,
    model: ModelArgument = None,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="What to ask. Piped text is added.", show_default=False)
    ] = None,
    model_flag: ModelFlag = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    stop: Annotated[
        list[str] | None,
        typer.Option(
            help="End the answer before this text. Repeatable.", rich_help_panel=SamplingDefaults.HELP_SECTION
        ),
    ] = None,
) -> None:
    """Answer a prompt on standard output, or with no prompt, chat in the terminal."""
    if model_flag and prompt is None:
        model, prompt = None, model  # after --model, the first argument is the prompt
    model = pick_model(model, model_flag)
    given: dict[str, Any] = sampling.given() | {"stop": stop or ()}
    Sampling(**given)  # refuse a bad flag before the model loads
    from stoker.cli.conversation import TerminalChat, chat_in_terminal
    from stoker.llm import LLM

    with LLM(model, **asdict(options)) as llm:
        conversation = TerminalChat(llm, Sampling(**llm.sampling_defaults | given), system, chat)
        if prompt is None and sys.stdin.isatty():
            chat_in_terminal(conversation)
        else:
            conversation.answer(_with_piped_text(prompt))


def _with_piped_text(prompt: str | None) -> str:
    piped = ""
    if not sys.stdin.isatty() and (prompt is None or _has_piped_text()):
        piped = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig", "replace").read().rstrip()
    if text := "\n\n".join(filter(None, [prompt, piped])):
        return text
    raise StokerError("The prompt is empty. Give it after the model, pipe it in, or run in a terminal to chat.")


def _has_piped_text() -> bool:
    """Whether to wait for standard input. A pipeline may be slow, but ssh, CI and programs leave a silent pipe open."""
    try:
        if select.select([sys.stdin], [], [], _PIPE_WAIT_SECONDS)[0]:
            return True
    except io.UnsupportedOperation:  # a stream in memory
        return True
    if _is_in_a_pipeline():
        typer.echo("Waiting for the text on standard input.", err=True)
        return True
    typer.echo("Nothing has come on standard input, so only the prompt is used.", err=True)
    return False


def _is_in_a_pipeline() -> bool:
    """Whether a process other than our ancestors can write to standard input. /proc shows a write end by its mode."""
    pipe = Path("/proc/self/fd/0").readlink()
    for process in {*psutil.pids()} - {parent.pid for parent in psutil.Process().parents()}:
        with suppress(OSError):  # the process has ended, or is another user's
            for end in Path(f"/proc/{process}/fd").iterdir():
                with suppress(OSError):
                    if str(pipe).startswith("pipe:") and end.readlink() == pipe and end.lstat().st_mode & stat.S_IWUSR:
                        return True
    return False
