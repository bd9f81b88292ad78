"""The engine's options. `LLM` takes them as keywords and every command as flags, so each is described here once."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from stoker.errors import StokerError
from stoker.experts.stats.totals import WINDOW_STEPS
from stoker.formats import FORMATS

MAX_RANKS = 16
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)


def parse_size(name: str, value: int | str, may_be_zero: bool = False) -> int:
    """Returns the bytes in a size such as `8GB` or `7.5 GiB`. GB also means 2**30 bytes, as on a GPU's box."""
    match = _SIZE.fullmatch(str(value).strip())
    nbytes = float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()) if match else 0
    if not (2**20 <= nbytes < 2**60 or (may_be_zero and match and not nbytes)):
        raise StokerError(f"{flag(name)} needs a size with its unit, such as 8GiB, not {value!r}.")
    return int(nbytes)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _option(default: Any, text: str, **rules: Any) -> Any:
    """Declares a field of `Options`, with its help text and the rules that `_checked` applies to it.

    `choices` lists the allowed words. `least` and `most` bound a whole number. `share=True` asks for a number in (0,
    1], and `size=True` for a size with its unit, which `may_be_zero`. `path` asks for a file name or URL, and is the
    placeholder that --help shows.
    """
    return field(default=default, metadata={"help": text, **rules})


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str = _option("auto", "Where dense layers run.", choices=("auto", "cuda", "xpu", "cpu"))
    moe_backend: str = _option(
        "auto",
        "Where experts run: all on the GPU (resident), fetched on a miss (offload), "
        "misses shared with the CPU (hybrid), or all on the CPU.",
        choices=("auto", "resident", "offload", "hybrid", "cpu"),
    )
    moe_cache_auto: bool = _option(False, "Give the expert cache all spare GPU memory. This is the default.")
    moe_cache_size: int | None = _option(None, "Expert cache size, in experts.", least=0)
    moe_cache_rate: float | None = _option(None, "Expert cache size, as a share of all experts.", share=True)
    moe_cache_policy: str = _option("frequency", "Which expert the cache evicts.", choices=("frequency", "lru"))
    moe_hybrid_max_fetch: int | None = _option(
        None, "Most experts fetched per layer and decode step. Unset, measured rates decide.", least=0
    )
    moe_overlap: bool = _option(True, "Run the CPU's and the GPU's experts at once. FREETOKEN_HYBRID_OVERLAP=0 is off.")
    moe_prefetch: bool = _option(True, "Copy experts that the next layer is likely to need, while PCIe is idle.")
    moe_cpu_threads: int | None = _option(
        None, "CPU threads. Unset, the physical cores that we may use.", least=1, most=1024
    )
    moe_prefill_hit_d2d: bool = _option(False, "Prefill runs cached experts where they are. It always does.")
    moe_collect_stats: bool = _option(False, f"Log how the expert cache is doing, every {WINDOW_STEPS} decode steps.")
    moe_record_trace: str | None = _option(None, "Write decode's routing to this .npz file.", path="FILE")
    ple_backend: str = _option(
        "auto",
        "Where a model's table of n-grams is: pinned in RAM, or read from disk. Unset, pinned if all else fits too.",
        choices=("auto", "pinned", "disk"),
    )
    num_tokens: int | None = _option(None, "Tokens in the KV pool, over all requests.", least=2)
    max_model_len: int | None = _option(None, "Longest sequence, prompt and answer together.", least=2)
    max_step_tokens: int | None = _option(
        None, "Most tokens in one step; longer prompts go in chunks.", least=1, most=32768
    )
    kv_cache_dtype: str = _option(
        "auto", "How keys and values are kept: in FP16 (auto), or in half the memory.", choices=("auto", "fp8")
    )
    kv_host_memory: int | str | None = _option(
        None,
        "RAM for context that leaves the KV pool, such as 8GiB, or 0. Unset, half of what is spare, up to 16GiB; "
        "0 with no GPU and a model that needs no snapshots.",
        size=True,
        may_be_zero=True,
    )
    kv_store: str | None = _option(
        None,
        "Where context outlasts the process: a folder, valkey://HOST, redis://HOST or lmcache:CONFIG.",
        path="PATH_OR_URL",
    )
    kv_store_size: int | str | None = _option(None, "Most that such a folder holds. Unset, 32GiB.", size=True)
    kv_min_load: int | None = _option(
        None, "Fewest stored tokens that are loaded and not computed. Unset, measured speeds decide.", least=0
    )
    memory_ratio: float = _option(0.9, "Share of the free GPU memory to use.", share=True)
    gpu_memory: int | str | None = _option(
        None, "GPU memory to use, such as 8GiB. Overrides --memory-ratio.", size=True
    )
    host_memory: int | str | None = _option(None, "Host memory to use, such as 32GiB. Unset, what is free.", size=True)
    max_running_requests: int | None = _option(
        None,
        "Most requests in a batch; the others wait. Unset, 8, or fewer if their state is large.",
        least=1,
        most=4096,
    )
    cuda_graph_max_bs: int | None = _option(None, "Largest decode batch to capture as a graph; 0 is none.", least=0)
    tp_size: int = _option(1, "Tensor-parallel ranks: one on each GPU, or all on the CPU.", least=1, most=MAX_RANKS)
    random_weights: bool = _option(False, "Build the model from its config alone, with seeded random weights.")
    random_format: str | None = _option(None, "Format of the random experts.", choices=tuple(FORMATS))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        known = [option.name for option in fields(cls)]
        for name in keywords.keys() - set(known):
            close = difflib.get_close_matches(name, known, n=1)
            raise StokerError(f"There is no option {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
        return cls(**keywords)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is not None or option.default is not None:
                object.__setattr__(self, option.name, _checked(option.name, value, option.metadata))
        if os.environ.get("FREETOKEN_HYBRID_OVERLAP", "").strip().lower() in ("0", "false", "no", "off"):
            object.__setattr__(self, "moe_overlap", False)
        if self.moe_cache_auto + (self.moe_cache_size is not None) + (self.moe_cache_rate is not None) > 1:
            raise StokerError("Give only one of --moe-cache-auto, --moe-cache-size and --moe-cache-rate.")
        if self.kv_store_size and not self.kv_store:
            raise StokerError("--kv-store-size needs --kv-store. For the tier in RAM, use --kv-host-memory.")


def _checked(name: str, value: Any, rules: Mapping[str, Any]) -> Any:
    """Returns the option's value in normal form, or raises an error that names its flag."""
    if "choices" in rules:
        value = str(value).strip().lower()
        if value not in rules["choices"]:
            raise StokerError(f"{flag(name)} must be one of {', '.join(rules['choices'])}, not {value!r}.")
    if "least" in rules and not (isinstance(value, Integral) and value >= rules["least"]):
        raise StokerError(f"{flag(name)} must be a whole number of {rules['least']} or more, not {value!r}.")
    if "most" in rules and value > rules["most"]:
        raise StokerError(f"{flag(name)} can be at most {rules['most']}, not {value}.")
    if "share" in rules and not (isinstance(value, Real) and 0 < float(value) <= 1):
        raise StokerError(f"{flag(name)} must be a share above 0 and at most 1, such as 0.25, not {value!r}.")
    if "path" in rules and not (isinstance(value, str | os.PathLike) and (value := os.fspath(value)).strip()):
        raise StokerError(f"{flag(name)} needs a name, not {value!r}.")
    return parse_size(name, value, "may_be_zero" in rules) if "size" in rules else value
