"""`/props`, from which llama-server's clients learn the context's size, the chat template and the default settings."""

from dataclasses import asdict
from importlib.metadata import version

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from stoker.chat.conversation import Json
from stoker.llm import model_and_plan
from stoker.sampling import Sampling
from stoker.server.served_model import ServedModel

_SAME_NAMES = "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "ignore_eos"


def routes(served: ServedModel) -> APIRouter:
    router, tokenizer, chat = APIRouter(), served.chat_format.tokenizer, served.chat_format.defaults
    (model, plan), build = model_and_plan(served.llm), f"stoker {version('stoker')}"

    @router.get("/props")
    async def props() -> Response:
        settings = {"params": _params(Sampling(**served.llm.sampling_defaults)), "n_ctx": served.llm.max_model_len}
        return JSONResponse(
            {
                "default_generation_settings": settings,
                "chat_defaults": asdict(chat) | {"chat_template_kwargs": chat.variables},  # llama-server has none
                "total_slots": plan.max_running_requests,
                "model_alias": served.name,
                "model_path": model,
                "modalities": {"vision": served.chat_format.images is not None, "audio": False},
                "endpoint_slots": False,
                "endpoint_props": False,  # whether a POST may change these
                "endpoint_metrics": True,
                "chat_template": tokenizer.chat_template,
                "chat_template_caps": dict.fromkeys(
                    ["supports_tools", "supports_tool_calls"], served.chat_format.shows_tools
                ),
                "bos_token": tokenizer.named_tokens.get("bos_token", ""),
                "eos_token": tokenizer.named_tokens.get("eos_token", ""),
                "build_info": build,
                "is_sleeping": served.llm.is_sleeping,
            }
        )

    return router


def _params(sampling: Sampling) -> Json:
    """Returns what a chat request gets if it sets nothing, under llama-server's names. There, -1 means unset."""
    optional = {
        "seed": sampling.seed,
        "repeat_last_n": sampling.repeat_last_n,
        "max_tokens": sampling.max_tokens,
        "n_predict": sampling.max_tokens,
    }
    return {
        **{name: getattr(sampling, name) for name in _SAME_NAMES},
        "repeat_penalty": sampling.repetition_penalty,
        **{name: -1 if value is None else value for name, value in optional.items()},
    }
