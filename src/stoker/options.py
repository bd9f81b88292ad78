"""The engine's options. `LLM` takes them as keywords and every command as flags, so each is described here once.

This module must not import torch, because `stoker serve --help` imports it.
"""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar

from stoker.errors import StokerError

MAX_RANKS = 16
MAX_DRAFT_TOKENS = 7  # a row's logits are bitwise the same in steps of up to 8 rows
CHAT_SECTION = "Reasoning and the chat template"  # of --help
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)
_TOKENS = re.compile(r"(\d{1,3}(?:[,_]\d{3}){1,3}|\d{1,12}|\d{1,9}\.\d{1,9}(?=\s*[km]))\s*([km])?", re.IGNORECASE)
_MOST_FILE_BYTES = 4 << 20
_MOST_FACTOR = 128


def parse_size(name: str, value: int | str, may_be_zero: bool = False) -> int:
    """Returns the bytes in a size such as `8GB` or `7.5 GiB`. GB also means 2**30 bytes, as on a GPU's box."""
    match = _SIZE.fullmatch(str(value).strip())
    nbytes = float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()) if match else 0
    if match and not may_be_zero and not nbytes:
        raise StokerError(f"{flag(name)} needs a size above zero, such as 8GiB, not {value!r}.")
    if match and nbytes and not 2**20 <= nbytes < 2**60 and match[2]:
        raise StokerError(f"{flag(name)} needs a size from 1MiB to a million TiB, not {value!r}.")
    if not (2**20 <= nbytes < 2**60 or (may_be_zero and match and not nbytes)):
        raise StokerError(f"{flag(name)} needs a size with its unit, such as 8GiB, not {value!r}.")
    return int(nbytes)


def parse_tokens(name: str, text: str) -> int:
    """Returns the number in a count of tokens such as `32768` or `32k`. As in a model's name, k means 1,024."""
    if text.strip() == "-1":  # no limit, where that is allowed
        return -1
    if not (match := _TOKENS.fullmatch(text.strip())):
        raise StokerError(f"{flag(name)} must be a whole number of tokens, such as 32768 or 32k, not {text!r}.")
    return int(float(match[1].replace(",", "")) * 1024 ** " km".index((match[2] or " ").lower()))


def read_text_file(name: str, path: str) -> str:
    """Returns the text of the small file that an option names, whichever editor saved it."""
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111  (Path's raises for an unknown user)
            data = file.read(_MOST_FILE_BYTES + 1)
        if len(data) > _MOST_FILE_BYTES:
            raise StokerError(f"{flag(name)} takes a text file of up to 4 MiB, and {path} is larger.")
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise StokerError(f"Cannot read {path}, given as {flag(name)}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StokerError(f"{flag(name)} takes a text file in UTF-8, which {path} is not.") from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def declare(default: Any, text: str, **rules: Any) -> Any:
    """Declares a field of `Options`, with its help text and the rules that `_checked` applies to it.

    `choices` lists the allowed words, or is a function that does so if the list is slow to import. `least` and `most`
    bound a whole number, and `tokens=True` lets it be typed as 32k. `share=True` asks for a number in (0, 1], and
    `size=True` for a size with its unit, which `may_be_zero`. `path` asks for a file name or URL, and is the
    placeholder that --help shows; other text has a `placeholder`. `aliases` are more names for the flag,
    and `section` lists it apart from the other fields of its class. `factor=True` asks for a number from 1 to 128.
    """
    return field(default=default, metadata={"help": text, **rules})


def _format_names() -> tuple[str, ...]:
    from stoker.formats import FORMATS

    return tuple(FORMATS)


@dataclass(frozen=True, kw_only=True)
class Options:
    HELP_SECTION: ClassVar = "Engine"

    device: str = declare("auto", "Where dense layers run.", choices=("auto", "cuda", "xpu", "cpu"))
    moe_backend: str = declare(
        "auto",
        "Where experts run: all on the GPU (resident), fetched on a miss (offload), "
        "misses shared with the CPU (hybrid), or all on the CPU.",
        choices=("auto", "resident", "offload", "hybrid", "cpu"),
    )
    moe_cache_auto: bool = declare(False, "Give the expert cache all spare GPU memory. This is the default.")
    moe_cache_size: int | None = declare(None, "Expert cache size, in experts.", least=0)
    moe_cache_rate: float | None = declare(None, "Expert cache size, as a share of all experts.", share=True)
    moe_cache_policy: str = declare("frequency", "Which expert the cache evicts.", choices=("frequency", "lru"))
    moe_hybrid_max_fetch: int | None = declare(
        None, "Most experts fetched per layer and decode step. Unset, measured rates decide.", least=0
    )
    moe_overlap: bool = declare(True, "Run the CPU's and the GPU's experts at once. FREETOKEN_HYBRID_OVERLAP=0 is off.")
    moe_prefetch: bool = declare(True, "Copy experts that the next layer is likely to need, while PCIe is idle.")
    moe_cpu_threads: int | None = declare(
        None, "CPU threads. Unset, the physical cores that we may use.", least=1, most=1024
    )
    moe_pinned_memory: int | str | None = declare(
        None,
        "Most RAM of experts to pin, such as 8GiB, or 0. Unset, all that the driver allows.",
        size=True,
        may_be_zero=True,
    )
    moe_prefill_hit_d2d: bool = declare(False, "Prefill runs cached experts where they are. It always does.")
    moe_collect_stats: bool = declare(False, "Log how the expert cache is doing, every 256 decode steps.")
    moe_record_trace: str | None = declare(None, "Write decode's routing to this .npz file.", path="FILE")
    ple_backend: str = declare(
        "auto",
        "Where a model's table of n-grams is: pinned in RAM, or read from disk. Unset, pinned if all else fits too.",
        choices=("auto", "pinned", "disk"),
    )
    dense_format: str = declare(
        "auto",
        "How dense matrices are held: as stored (auto), or with floats rounded to 8 bits, for speed and room.",
        choices=("auto", "q8_0"),
    )
    rope_scaling: str | None = declare(
        None,
        "How RoPE is stretched for a longer context. Unset, as the model says.",
        choices=("none", "linear", "yarn"),
    )
    rope_scale: float | None = declare(None, "How many times as long that makes the context, such as 4.", factor=True)
    yarn_orig_ctx: int | None = declare(
        None, "The context that YaRN stretches. Unset, the model's.", least=2, most=1 << 24, tokens=True
    )
    num_tokens: int | None = declare(None, "Tokens in the KV pool, over all requests.", least=2, tokens=True)
    max_model_len: int | None = declare(
        None, "Longest sequence, prompt and answer together, such as 32k.", least=2, tokens=True
    )
    max_step_tokens: int | None = declare(
        None, "Most tokens in one step; longer prompts go in chunks.", least=1, most=32768, tokens=True
    )
    kv_cache_dtype: str = declare(
        "auto", "How keys and values are kept: in FP16 (auto), or in half the memory.", choices=("auto", "fp8")
    )
    kv_host_memory: int | str | None = declare(
        None,
        "RAM for context that leaves the KV pool, such as 8GiB, or 0. Unset, half of what is spare, up to 16GiB; "
        "0 with no GPU and a model that needs no snapshots.",
        size=True,
        may_be_zero=True,
    )
    kv_store: str | None = declare(
        None,
        "Where context outlasts the process: a folder, valkey://HOST, redis://HOST or lmcache:CONFIG.",
        path="PATH_OR_URL",
    )
    kv_store_size: int | str | None = declare(None, "Most that such a folder holds. Unset, 32GiB.", size=True)
    kv_min_load: int | None = declare(
        None,
        "Fewest stored tokens that are loaded and not computed. Unset, measured speeds decide.",
        least=0,
        tokens=True,
    )
    memory_ratio: float = declare(0.9, "Share of the free GPU memory to use.", share=True)
    gpu_memory: int | str | None = declare(
        None, "GPU memory to use, such as 8GiB. Overrides --memory-ratio.", size=True
    )
    sleep_idle_seconds: int = declare(
        -1, "Free the GPU's memory after this long without a request; -1 is never.", least=-1, most=10**7
    )
    host_memory: int | str | None = declare(None, "Host memory to use, such as 32GiB. Unset, what is free.", size=True)
    max_running_requests: int | None = declare(
        None,
        "Most requests in a batch; the others wait. Unset, 8, or fewer if their state is large.",
        least=1,
        most=4096,
    )
    cuda_graph_max_bs: int | None = declare(None, "Largest decode batch to capture as a graph; 0 is none.", least=0)
    speculate: str = declare(
        "auto",
        "Where drafts of the next tokens come from: the request's own context (lookup), the model's MTP head, or both.",
        choices=("auto", "off", "lookup", "mtp"),
    )
    draft_tokens: int = declare(MAX_DRAFT_TOKENS, "Most tokens drafted in one step.", least=0, most=MAX_DRAFT_TOKENS)
    draft_model: str | None = declare(None, "A file with the model's MTP head, if it is kept elsewhere.", path="FILE")
    vision: bool = declare(True, "Read images, if the model has a vision tower. It is loaded at the first image.")
    mmproj: str | None = declare(None, "A GGUF model's vision tower, if it is not beside the model.", path="FILE")
    image_max_tokens: int | None = declare(
        None,
        "Scale an image down to about this many tokens. Unset, the family's usual.",
        least=4,
        most=16384,
        tokens=True,
    )
    tp_size: int = declare(1, "Tensor-parallel ranks: one on each GPU, or all on the CPU.", least=1, most=MAX_RANKS)
    chat_template_file: str | None = declare(
        None, "A Jinja file to use in place of the model's own chat template.", path="FILE", section=CHAT_SECTION
    )
    random_weights: bool = declare(False, "Build the model from its config alone, with seeded random weights.")
    random_format: str | None = declare(
        None, "Format of the random experts, such as nvfp4 or q4_k. A wrong name lists them all.", choices=_format_names
    )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        known = [option.name for option in fields(cls)]
        for name in keywords.keys() - set(known):
            close = difflib.get_close_matches(name, known, n=1)
            raise StokerError(f"There is no option {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
        return cls(**keywords)

    def __post_init__(self) -> None:
        check_fields(self)
        if os.environ.get("FREETOKEN_HYBRID_OVERLAP", "").strip().lower() in ("0", "false", "no", "off"):
            object.__setattr__(self, "moe_overlap", False)
        if self.moe_cache_auto + (self.moe_cache_size is not None) + (self.moe_cache_rate is not None) > 1:
            raise StokerError("Give only one of --moe-cache-auto, --moe-cache-size and --moe-cache-rate.")
        if self.kv_store_size and not self.kv_store:
            raise StokerError("--kv-store-size needs --kv-store. For the tier in RAM, use --kv-host-memory.")


def check_fields(options: Any) -> None:
    """Checks each declared field of a frozen dataclass by its rules, and puts its value in normal form."""
    for option in fields(options):
        value = getattr(options, option.name)
        if value is not None or option.default is not None:
            object.__setattr__(options, option.name, _checked(option.name, value, option.metadata))


def _checked(name: str, value: Any, rules: Mapping[str, Any]) -> Any:
    """Returns the option's value in normal form, or raises an error that names its flag."""
    if "choices" in rules:
        value = str(value).strip().lower()
        if value not in (choices := rules["choices"]() if callable(rules["choices"]) else rules["choices"]):
            raise StokerError(f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}.")
    if "tokens" in rules and isinstance(value, str):
        value = parse_tokens(name, value)
    if "least" in rules and not (isinstance(value, Integral) and value >= rules["least"]):
        raise StokerError(f"{flag(name)} must be a whole number of {rules['least']} or more, not {value!r}.")
    if "most" in rules and value > rules["most"]:
        raise StokerError(f"{flag(name)} can be at most {rules['most']}, not {value}.")
    if "share" in rules and not (isinstance(value, Real) and 0 < float(value) <= 1):
        raise StokerError(f"{flag(name)} must be a share above 0 and at most 1, such as 0.25, not {value!r}.")
    if "factor" in rules and not (isinstance(value, Real) and 1 <= float(value) <= _MOST_FACTOR):
        raise StokerError(f"{flag(name)} must be a number from 1 to {_MOST_FACTOR}, such as 4, not {value!r}.")
    if "path" in rules and not (isinstance(value, str | os.PathLike) and (value := os.fspath(value)).strip()):
        raise StokerError(f"{flag(name)} needs a name, not {value!r}.")
    return parse_size(name, value, "may_be_zero" in rules) if "size" in rules else value
