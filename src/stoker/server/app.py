"""Builds the FastAPI application: its routes, its middleware, and which routes need the API key."""

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse

from stoker.chat.defaults import ChatDefaults
from stoker.errors import EngineError
from stoker.llm import LLM, chat_format
from stoker.server import gpu_memory, metrics, page, schema
from stoker.server.access import Access
from stoker.server.activity.prefixes import Prefixes
from stoker.server.activity.request_log import RecentRequests, RequestLog
from stoker.server.apis import chat, completions, infill, messages, models, props, responses, tokenize
from stoker.server.errors import add_error_handlers
from stoker.server.limits.admission import Admission
from stoker.server.paths import UsualPaths
from stoker.server.request_metrics import RequestMetrics
from stoker.server.served_model import ServedModel

_STOPPING = "The server is stopping, and takes no new requests."
_ROUTES_WITH_KEY = (
    chat,
    completions,
    infill,
    messages,
    responses,
    tokenize,
    models,
    props,
    gpu_memory,
    metrics,
    page,
    schema,
)


def create_app(
    llm: LLM, model_name: str, access: Access, dialect: str, defaults: ChatDefaults | None = None
) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(access.check_source)])
    app.state.is_stopping = False
    app.add_middleware(UsualPaths)
    app.add_middleware(Admission)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=[*access.origins], allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(RequestLog, recent=(recent := RecentRequests()))
    add_error_handlers(app)

    form = chat_format(llm, dialect, defaults)
    served = ServedModel(llm, model_name, RequestMetrics(model_name), form, recent, Prefixes(form.tokenizer))
    served.chat_format.tokenizer.grammars.warm_up()
    for api in _ROUTES_WITH_KEY:
        app.include_router(api.routes(served), dependencies=[Depends(access.check_key), Depends(_refuse_if_stopping)])
    app.include_router(page.files(), include_in_schema=False)

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        if app.state.is_stopping or llm.error:
            raise EngineError(str(llm.error or _STOPPING))
        return JSONResponse({"status": "ok"})

    return app


async def _refuse_if_stopping(request: Request) -> None:
    """Refuses new work while the server drains. Metrics and stored responses can be read until the end."""
    if request.app.state.is_stopping and request.method == "POST":
        raise EngineError(_STOPPING)
