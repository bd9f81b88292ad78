"""`stoker run`: answers a prompt or chats in the terminal, with a model that it loads or with a running server."""

import io
import select
import stat
import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import psutil
import typer

from stoker.chat.attachments import image_text
from stoker.chat.defaults import ChatDefaults, SamplingDefaults
from stoker.cli.clients.base import DEFAULT_URL
from stoker.cli.engine_flags import ModelArgument, ModelFlag, pick_model, with_engine_flags
from stoker.cli.suspend import suspending_between_steps
from stoker.errors import ImageError, StokerError
from stoker.options import Options, flag
from stoker.sampling import Sampling

if TYPE_CHECKING:
    from stoker.cli.terminal.conversation import Model

_PIPE_WAIT_SECONDS = 1.0
_SERVERS_OWN = (*(option.name for option in fields(Options)), "chat_template_date")  # no request can set these


@with_engine_flags
def run(
    context: typer.Context,
    options: Options,
    chat: ChatDefaults,
    sampling: SamplingDefaults,
    model: ModelArgument = None,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="What to ask. Piped text is added.", show_default=False)
    ] = None,
    model_flag: ModelFlag = None,
    url: Annotated[
        str | None,
        typer.Option(metavar="URL", help=f"Ask this server, and load no MODEL. With neither, {DEFAULT_URL}."),
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="STOKER_API_KEY", help="The server's key. Unset, STOKER_API_KEY.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An image to show with the first message. Repeatable.")
    ] = None,
    history: Annotated[bool, typer.Option(help="Keep what you type in a chat, for the Up key in later ones.")] = True,
    stop: Annotated[
        list[str] | None,
        typer.Option(
            help="End the answer before this text. Repeatable.", rich_help_panel=SamplingDefaults.HELP_SECTION
        ),
    ] = None,
) -> None:
    """Answer a prompt on standard output, or with no prompt, chat in the terminal.

    With no MODEL, it asks a running server.
    """
    given: dict[str, Any] = sampling.given() | {"stop": stop or ()}
    Sampling(**given)  # refuse a bad flag before the model loads
    images = [_image_text(path) for path in image or ()]
    typed = {
        name for name in context.params if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
    }
    engine_flags = [flag(name) for name in _SERVERS_OWN if name in typed]
    if prompt is not None or "model_flag" in typed:
        if "url" in typed:
            raise StokerError("A server has its own model. With --url, give only the prompt, in quotes.")
        url = None  # the command line's model wins over a config file's server
    if url is not None and engine_flags:
        raise StokerError(f"{engine_flags[0]} is not for a running server. Give it to `stoker serve`.")
    if prompt is None and (model_flag or url is not None):
        model, prompt = None, model  # after --model or --url, the first argument is the prompt
    with ExitStack() as stack:
        if url is not None or not (model is not None or model_flag is not None or engine_flags):
            answerer = _connect(url, api_key, given, chat)
        else:
            answerer = _load(stack, pick_model(model, model_flag), options, given, chat)
        _converse(answerer, system, prompt, images, history)


def _image_text(path: Path) -> str:
    """Checks the image now, so that a mistake is found before the model loads."""
    from stoker.vision.pixels import MAX_FILE_BYTES, decode, file_of

    try:
        with path.expanduser().open("rb") as opened:
            decode(file := file_of(opened.read(MAX_FILE_BYTES + 1)))
    except (OSError, ImageError) as error:
        raise StokerError(f"{path} cannot be read as an image. {getattr(error, 'strerror', error)}.") from None
    return image_text(file)


def _load(stack: ExitStack, model: str, options: Options, sampling: dict[str, Any], chat: ChatDefaults) -> "Model":
    from stoker.cli.terminal.local import LocalModel
    from stoker.llm import LLM, while_gpu_idles

    llm = stack.enter_context(LLM(model, **asdict(options)))
    stack.enter_context(suspending_between_steps(partial(while_gpu_idles, llm)))
    return LocalModel(llm, Sampling(**llm.sampling_defaults | sampling), chat)


def _connect(url: str | None, api_key: str | None, sampling: dict[str, Any], chat: ChatDefaults) -> "Model":
    from stoker.cli.clients.discover import discover
    from stoker.cli.terminal.remote import RemoteModel
    from stoker.cli.terminal.screen import note

    try:
        server = discover(DEFAULT_URL if url is None else url, api_key)
    except StokerError as error:
        if url is None:
            raise StokerError(f"{error} To load a model here instead, name it: `stoker run MODEL`.") from error
        raise
    if sys.stderr.isatty():
        note(f"Asking {server.model} at {server.url}.")
    return RemoteModel(server, sampling, chat)


def _converse(model: "Model", system: str | None, prompt: str | None, images: list[str], keeps_history: bool) -> None:
    from stoker.cli.terminal.conversation import TerminalChat

    conversation = TerminalChat(model, system, images)
    if prompt is None and sys.stdin.isatty():
        from stoker.cli.terminal.prompt import chat_in_terminal

        chat_in_terminal(conversation, keeps_history)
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
