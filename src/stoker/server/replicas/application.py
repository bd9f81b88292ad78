"""Defines the Ray Serve deployments, and the builder that `serve run` and a Serve config name."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

from stoker.chat.defaults import ChatDefaults, SamplingDefaults
from stoker.chat.dialects import dialect_for
from stoker.errors import StokerError
from stoker.options import Options
from stoker.server.access import Access
from stoker.server.listen import is_loopback
from stoker.server.replicas.front import Front
from stoker.server.replicas.replica import Replica, ReplicaSettings, start_log
from stoker.server.replicas.router import ReplicaRouter
from stoker.server.served_model import default_name

_UNLIMITED = 1 << 20  # requests wait in an engine's queue, which has a limit and keeps their streams alive
_DEFAULT_BATCH = 8
_MAX_PER_MACHINE = 100  # the most replicas that Ray allows on one machine
_CLOSING_SECONDS = 90  # an engine waits up to a minute for its store
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


class _Arguments(BaseModel):
    """The server's flags of `stoker serve`. Any other argument is an engine option."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, str_strip_whitespace=True)

    model: str = Field(min_length=1)
    replicas: int = Field(1, ge=1)
    api_key: str = Field("", min_length=1)  # an unset variable must not open the server to everyone
    allow_unauthenticated: bool = False
    served_model_name: str = ""
    dialect: str = "auto"
    log_level: str = Field("info", pattern="(?i)^(debug|info|warning|error)$")
    allowed_host: list[str] | str = []
    cors_origin: list[str] | str = []


class _Ingress:
    def __init__(self, replicas: DeploymentHandle, access: Access, allow_unauthenticated: bool, log_level: str) -> None:
        """Refuses a public address without a key. `build` cannot, since Serve's address is known only once it runs."""
        if access.api_key is None and not allow_unauthenticated and not is_loopback(host := _serve_host()):
            raise StokerError(
                f"Anyone who can reach {host} could use this server. Set api_key, or allow_unauthenticated: true "
                "to go without."
            )
        start_log(log_level)
        self._front = Front(replicas, access)

    def __serve_build_asgi_app__(self) -> Front:
        return self._front


def _serve_host() -> str:
    client = _get_global_client()
    assert client
    return client.http_config.host or "localhost"  # with none, Serve runs no proxy


def build(arguments: Mapping[str, Any]) -> serve.Application:
    """Builds the application for a running cluster. `arguments` are the flags of `stoker serve`, as text or values."""
    try:
        given = _Arguments.model_validate({name.replace("-", "_"): value for name, value in arguments.items()})
    except ValidationError as error:
        raise StokerError(f"Invalid {error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None
    flags = dict(given.model_extra or {})
    sampling = SamplingDefaults(**_take_fields(SamplingDefaults, flags))
    chat = ChatDefaults(**_take_fields(ChatDefaults, flags))
    options = Options.from_keywords(_take_fields(Options, flags) | flags)  # which refuses those that are left
    hosts, origins = ([arg] if isinstance(arg, str) else arg for arg in (given.allowed_host, given.cors_origin))
    access = Access.of(given.api_key or None, hosts, origins)
    dialect_for(given.dialect, "")
    name = given.served_model_name or default_name(given.model)
    settings = ReplicaSettings(
        given.model, options, name, access, given.dialect, sampling, chat, log_level=given.log_level
    )
    front = serve.deployment(
        serve.ingress()(_Ingress),
        name="Front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_UNLIMITED,
        logging_config=_LOGGING,
    )
    return front.bind(engines(settings, given.replicas), access, given.allow_unauthenticated, given.log_level)


def engines(settings: ReplicaSettings, count: int) -> serve.Application:
    options = settings.options
    if options.moe_record_trace:
        raise StokerError("Replicas would overwrite each other's --moe-record-trace. Record it with a single server.")
    takes_a_share = options.moe_cpu_threads and options.host_memory  # otherwise each replica plans for a whole machine
    deployment = serve.deployment(
        Replica,
        name="Engine",
        num_replicas=count,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus_per_replica(options)},
        max_replicas_per_node=_MAX_PER_MACHINE if takes_a_share else 1,
        max_ongoing_requests=_UNLIMITED,
        max_constructor_retry_count=count,
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=_CLOSING_SECONDS,
        request_router_config={
            "request_router_class": ReplicaRouter,
            "request_router_kwargs": {"batch": options.max_running_requests or _DEFAULT_BATCH},
        },
        logging_config=_LOGGING,
    )
    return deployment.bind(settings)


def gpus_per_replica(options: Options) -> int:
    return 0 if options.device == "cpu" else options.tp_size


def _take_fields(group: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Takes a dataclass's fields out of `flags`, and converts each to its type, since `serve run` passes only text."""
    values = {}
    for option in fields(group):
        if option.name in flags:
            value = flags.pop(option.name)
            kind: Any = str if isinstance(value, str) and "tokens" in option.metadata else option.type
            if kind in (str, str | None) and value is not None:  # YAML makes dates, mappings, and true of `on`
                value = json.dumps(value) if isinstance(value, dict) else str(value)
            try:
                values[option.name] = TypeAdapter(kind).validate_python(value)
            except ValidationError as error:
                raise StokerError(f"Invalid {option.name}: {error.errors()[0]['msg']}.") from None
    return values
