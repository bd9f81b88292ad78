"""`/openapi.json`. Routes read their own bodies, so their schemas are added here and not found by FastAPI."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse
from pydantic.json_schema import models_json_schema

from stoker.chat.conversation import Json
from stoker.server import gpu_memory
from stoker.server.apis import tokenize
from stoker.server.apis.chat_fields import ChatFields
from stoker.server.apis.completions import CompletionFields
from stoker.server.apis.infill import InfillFields
from stoker.server.apis.messages_fields import CountFields, MessagesFields
from stoker.server.apis.responses_fields import ResponsesFields
from stoker.server.body import Fields
from stoker.server.served_model import ServedModel

_BODIES: dict[str, list[type[Fields]]] = {
    "/v1/chat/completions": [ChatFields],
    "/v1/completions": [CompletionFields],
    "/v1/messages": [MessagesFields],
    "/v1/messages/count_tokens": [CountFields],
    "/v1/responses": [ResponsesFields],
    "/infill": [InfillFields],
    "/tokenize": [tokenize.TextFields, tokenize.ChatTextFields],
    "/apply-template": [tokenize.TemplateFields],
    "/detokenize": [tokenize.TokensFields],
    "/gpu-memory": [gpu_memory.BudgetFields],
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type"],
            "properties": {"message": {"type": "string"}, "type": {"type": "string"}},
        }
    },
}
_NOTE = "Unknown fields are ignored, and null means unset. Replies are those of OpenAI's and Anthropic's APIs."


def routes(served: ServedModel) -> APIRouter:
    router = APIRouter()

    @router.get("/openapi.json", include_in_schema=False)
    def schema(request: Request) -> Response:  # not async, so that it runs on a worker thread
        return JSONResponse(_describe(request.app))

    return router


def _describe(app: FastAPI) -> Json:
    document = get_openapi(title="Stoker", version=version("stoker"), description=_NOTE, routes=app.routes)
    wanted: list[Any] = [(fields, "validation") for forms in _BODIES.values() for fields in forms]
    references, shapes = models_json_schema(wanted, ref_template="#/components/schemas/{model}")
    failure = {"description": "An error", "content": _json({"$ref": "#/components/schemas/Error"})}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            operation["responses"] = {"200": {"description": "The reply"}, "default": failure}
            if method == "post" and path in _BODIES:
                forms = [references[fields, "validation"] for fields in _BODIES[path]]
                body = {"anyOf": forms} if len(forms) > 1 else forms[0]
                operation["requestBody"] = {"required": True, "content": _json(body)}
    document["paths"]["/health"]["get"]["security"] = []
    components = {"schemas": shapes["$defs"] | {"Error": _ERROR}, "securitySchemes": _KEYS}
    return document | {"components": components, "security": [{name: []} for name in _KEYS]}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
