"""`stoker serve`: runs the HTTP server."""

import logging
import os
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Annotated, Literal

import typer

from stoker.chat.defaults import ChatDefaults, SamplingDefaults
from stoker.cli.engine_flags import ModelArgument, ModelFlag, pick_model, with_engine_flags
from stoker.cli.suspend import suspending_between_steps
from stoker.errors import StokerError
from stoker.options import Options


@with_engine_flags
def serve(
    options: Options,
    chat: ChatDefaults,
    sampling: SamplingDefaults,
    model: ModelArgument = None,
    model_flag: ModelFlag = None,
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 picks a free one.")] = 1919,
    api_key: Annotated[
        str | None,
        typer.Option(help="Require this key, except on /health and the page's files. Unset, STOKER_API_KEY."),
    ] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Serve other machines even though there is no API key.")
    ] = False,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model's name in responses. Unset, MODEL's.")
    ] = None,
    dialect: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="How the model writes reasoning and tool calls. A wrong name lists them all."
        ),
    ] = "auto",
    allowed_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Answer to this name too, as behind a proxy. Repeatable.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Let pages at this origin call the server. Repeatable.")
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, max=64, help="Run this many engines behind the address, on Ray Serve.")
    ] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        typer.Option(
            case_sensitive=False,
            metavar="LEVEL",
            help="debug, info, warning or error. info logs a line for each POST, and warning only for failed requests.",
        ),
    ] = "info",
) -> None:
    """Serve the OpenAI and Anthropic APIs over HTTP."""
    logging.getLogger("stoker").setLevel(log_level.upper())
    model = pick_model(model, model_flag)
    api_key = _key(api_key)
    if not (host := host.strip().strip("[]")):  # a URL has an IPv6 address in brackets
        raise StokerError("--host is empty. Give an address, such as 0.0.0.0 for every interface.")
    from stoker.chat.dialects import dialect_for

    dialect_for(dialect, "")  # refuse an unknown name before torch is imported
    import uvicorn

    from stoker.hardware.local_ray import import_ray
    from stoker.llm import LLM, while_gpu_idles
    from stoker.server.access import Access
    from stoker.server.activity.log_writer import log_in_background
    from stoker.server.limits.heap import serving_heap
    from stoker.server.listen import Server, is_loopback, listen, url
    from stoker.server.served_model import default_name
    from stoker.startup.follower import follow_under_torchrun

    if api_key is None and not allow_unauthenticated and not is_loopback(host):
        raise StokerError(
            f"Anyone who can reach {host} could use this server. Set a key with --api-key or STOKER_API_KEY, "
            "or add --allow-unauthenticated to go without."
        )
    access = Access.of(api_key, allowed_host or (), cors_origin or ())
    follow_under_torchrun(options)
    # Bind the port first, so that a port in use is reported before minutes of loading.
    with listen(host, port) as listener, ExitStack() as stack:
        name = (served_model_name or "").strip() or default_name(model)
        server: uvicorn.Server
        if replicas:
            import_ray("--replicas", "ray.serve")
            from stoker.server.replicas.local import ReplicaSettings, replicated

            settings = ReplicaSettings(model, options, name, access, dialect, sampling, chat, log_level=log_level)
            server = stack.enter_context(replicated(settings, replicas))
        else:
            llm = stack.enter_context(LLM(model, **asdict(options)))
            stack.enter_context(suspending_between_steps(partial(while_gpu_idles, llm)))
            llm.sampling_defaults |= sampling.given()
            server = Server(llm, name, access, dialect, chat)
        stack.enter_context(serving_heap())
        typer.echo(f"Live figures and a chat box are at {url(listener)}/", err=True)
        typer.echo(f"Serving {name} at {url(listener)}/v1", err=True)
        stack.enter_context(log_in_background())
        server.run([listener])


def _key(flag: str | None) -> str | None:
    """Returns the API key, and refuses an empty one. Typer's `envvar` would read it as none, and open the server."""
    source, key = ("STOKER_API_KEY", os.environ.get("STOKER_API_KEY")) if flag is None else ("--api-key", flag)
    if key is not None and not key.strip():
        raise StokerError(f"{source} is empty. Give a key, or leave it unset.")
    return key and key.strip()
