"""What `stoker doctor --report` writes: facts for a bug report, which a user can publish without reading them.

It reads no model, log or saved context, so it holds no prompt. Names and paths can only come in through the text of an
error or a version, and are replaced there.
"""

import getpass
import json
import logging
import os
import platform
import re
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from stoker.bench.machine_json import as_object, check_counts
from stoker.bench.machine_report import inspect_machine
from stoker.bench.protocol import run_bench
from stoker.hardware.device import Device
from stoker.hardware.host import cache_folder, is_wsl
from stoker.kernels.check import record
from stoker.options import Options

_PACKAGES = re.compile(r"stoker|torch|(pytorch-)?triton(-\w+)?|transformers|tokenizers|numpy|gguf|llguidance")
_VARIABLES = "STOKER_CPU_ISA", "STOKER_PLAIN_SCHEDULE", "HSA_OVERRIDE_GFX_VERSION"
_MODEL = {  # two layers of Qwen3-30B-A3B, with a quarter of their experts and a small vocabulary
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "vocab_size": 4096,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_PROMPT_TOKENS, _DECODE_TOKENS, _REPEATS = 512, 64, 3
# A quoted path may hold spaces. Any other ends at one, unless it is in a folder that `without_names` knows.
_PATH = re.compile(
    r"""(?<=')[~/][^'\n]+(?=')|(?<=")[~/][^"\n]+(?=")|(?:file://|\b[A-Z]:\\|(?<![\w/])~?/(?=[\w.]))\S*"""
)


def gather_report(kind: str, tries_pinning: bool) -> dict[str, Any]:
    """Returns the report. A section that fails holds its error, since a broken machine is what it is for."""
    sections: dict[str, Callable[[], object]] = {
        "versions": _versions,
        "machine": lambda: as_object(inspect_machine(kind, tries_pinning)),
        "benchmark": lambda: _benchmark(kind),
        "kernel_checks": lambda: _kernel_checks(kind),  # after the benchmark, whose start runs the check
    }
    return without_names({name: _attempt(section) for name, section in sections.items()})


def without_names(value: Any) -> Any:
    """Replaces every path, the user's name and the host's name in the strings of a JSON value."""
    if isinstance(value, dict):
        return {key: without_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_names(item) for item in value]
    if not isinstance(value, str):
        return value
    for folder in sorted({str(Path.home()), str(Path.cwd()), str(cache_folder()), sys.prefix}, key=len, reverse=True):
        value = value.replace(folder, re.sub(r"\s", "_", folder))
    value, host = _PATH.sub("<path>", value), platform.node()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # in a container, the user may have no name
        names[getpass.getuser()] = "<user>"
    for name in filter(None, names):
        value = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", names[name], value)
    return value


def _attempt(section: Callable[[], object]) -> object:
    try:
        return section()
    except Exception as error:  # whatever a driver or a compiler raises
        frames = traceback.walk_tb(error.__traceback__)
        places = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}:{line}" for frame, line in frames]
        return {"error": f"{type(error).__name__}: {error}", "traceback": places}


def _versions() -> dict[str, Any]:
    installed = {str(package.name).lower().replace("_", "-"): package for package in metadata.distributions()}
    packages = {name: installed[name].version for name in sorted(filter(_PACKAGES.fullmatch, installed))}
    return {
        "packages": packages | {"torch": torch.__version__},  # on PyPI, torch's metadata does not name its CUDA build
        "python": platform.python_version(),
        "linux": platform.release(),
        "libc": " ".join(platform.libc_ver()),
        "wsl": is_wsl(),
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _benchmark(kind: str) -> dict[str, Any]:
    """Starts an engine on a small model of random weights. Beside a GPU, a quarter of its experts are cached."""
    options = Options(
        device=kind,
        random_weights=True,
        random_format="nvfp4",
        moe_cache_rate=0.25 if Device(kind).is_gpu else None,
        num_tokens=2 * _PROMPT_TOKENS,
        max_running_requests=1,
        kv_host_memory=0,
    )
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder) / "config.json").write_text(json.dumps(_MODEL))
        logging.disable(logging.INFO)  # start-up's tips would be about a model that the user does not have
        try:
            return run_bench(str(config), options, [1], [_PROMPT_TOKENS], None, _DECODE_TOKENS, _REPEATS)
        finally:
            logging.disable(logging.NOTSET)


def _kernel_checks(kind: str) -> dict[str, Any] | None:
    if not (device := Device(kind)).is_gpu:
        return None
    checks = record.load(record.Setup.here(device))
    return check_counts(checks) | {"failures": list(dict.fromkeys(checks.failed.values()))}
