"""Reads the weights' formats from a config's `quantization_config`.

Random weights follow the config. For real weights, each matrix's format is detected from its tensors.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from stoker.checkpoint.locate import Location, read_json
from stoker.checkpoint.source import MatrixRef
from stoker.errors import StokerError
from stoker.formats import BF16, FORMATS, Format
from stoker.formats.field import Kind
from stoker.formats.integer import INT4_GROUPS, int4

Settings = Mapping[str, Any]  # a config's quantization_config

# A key that matches this signals weights that were transformed in a way that the engine would have to undo.
WEIGHT_TRANSFORM = re.compile(r"hadamard|rotat|permut|transform(?!er)", re.IGNORECASE)

_MODELOPT = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8_block",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "W4A8_NVFP4_FP8": "nvfp4",
    "MXFP4": "mxfp4",
    "W4A16_MXFP4": "mxfp4",
    "W4A8_MXFP4_FP8": "mxfp4",
}
_AUTO_ROUND_PACKINGS = {
    "auto_round": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round:gptqmodel": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round:auto_gptq": {"quant_method": "gptq", "checkpoint_format": "gptq"},
    "auto_round:auto_awq": {"quant_method": "awq"},
}
_EXCLUSIONS = "modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules"
ROUTER = re.compile(r"\.(gate|shared_expert_gate|router(\.\w+)?)$")


def settings_of(config_path: Path, fields: Mapping[str, Any]) -> Settings:
    """Finds the settings in the config, or in the file that ModelOpt or early AutoGPTQ leaves beside it."""
    text = fields.get("text_config")
    settings = fields.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    prefix = "" if config_path.name == "config.json" else f"{config_path.stem}."
    if not settings and (side := config_path.with_name(f"{prefix}hf_quant_config.json")).exists():
        settings = read_json(side).get("quantization")
    if not settings and (side := config_path.with_name(f"{prefix}quantize_config.json")).exists():
        settings = {"quant_method": "gptq"} | read_json(side)
    if not isinstance(settings or {}, dict):
        raise StokerError(f"{config_path} is not a valid config: its quantization_config is not an object.")
    return _without_auto_round(settings or {})


def _without_auto_round(settings: Settings) -> Settings:
    """AutoRound stores integers as GPTQ or AWQ does. Returns the settings that such a checkpoint would have."""
    packing = _AUTO_ROUND_PACKINGS.get(str(settings.get("packing_format", "auto_round:auto_gptq")))
    if settings.get("quant_method") != "auto-round" or settings.get("data_type", "int") != "int" or not packing:
        return settings
    extra = settings.get("extra_config")
    exceptions = extra.items() if isinstance(extra, dict) else ()
    bits = {name: entry.get("bits", 4) for name, entry in exceptions if isinstance(entry, dict)}
    floats = [f"re:{name}" if "*" in name else name for name in bits if bits[name] in (16, 32)]
    return {**settings, **packing, "desc_act": False, "ignore": floats, "lm_head": bits.get("lm_head") == 4}


def int4_group(group: int, cols: int) -> int:
    """Returns the largest supported group size that divides a checkpoint's, or 0. A `group` of -1 means whole rows."""
    return next((size for size in INT4_GROUPS if cols % size == 0 and (group == -1 or group % size == 0)), 0)


@dataclass(frozen=True)
class _Int4:
    group: int
    scale: Kind
    zero_point: bool
    ordered: bool


_Choice = str | _Int4  # a string is a key of FORMATS, or else the name of a format that we cannot run


class _Modules:
    """The modules that match a list of names, globs and `re:` patterns. A name or glob also matches the children."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._expressions = [re.compile(pattern[3:]) for pattern in patterns if pattern.startswith("re:")]
        plain = [self._dotted(pattern) for pattern in patterns if not pattern.startswith("re:")]
        self._names = [pattern for pattern in plain if "*" not in pattern]
        self._globs = [f"*{pattern}*" for pattern in plain if "*" in pattern]

    def __contains__(self, module: str) -> bool:
        dotted = self._dotted(module)
        return (
            any(name in dotted for name in self._names)
            or any(fnmatchcase(dotted, glob) for glob in self._globs)
            or any(expression.match(module) for expression in self._expressions)
        )

    @staticmethod
    def _dotted(name: str) -> str:
        return f".{name.replace('language_model.', '')}."  # a family may be published with this prefix or without


class Quantisation:
    """A `FormatSource` that gives each matrix the format that the config names for it."""

    def __init__(self, settings: Settings | None = None, fp4_experts: bool = False) -> None:
        self._settings = settings or {}
        self._method = str(self._settings.get("quant_method")).lower()
        self._fp4_experts = fp4_experts

    @classmethod
    def from_config(cls, location: Location, config: Any) -> "Quantisation":
        # A text config that was taken out of a multimodal one has lost the settings, so the file comes first.
        fields = vars(config) | (read_json(location.config) if location.config.exists() else {})
        return cls(settings_of(location.config, fields), fields.get("expert_dtype") == "fp4")

    def has(self, module: str) -> bool:
        return True

    def format_of(self, ref: MatrixRef) -> Format:
        try:
            choice = self._choice(ref)
            if isinstance(choice, _Int4) and (group := int4_group(choice.group, ref.cols)):
                return int4(group, choice.scale, zero_point=choice.zero_point, ordered=choice.ordered)
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise StokerError(f"The config's quantization_config cannot be understood ({error!r}).") from None
        if isinstance(choice, _Int4) or choice not in FORMATS:
            name = f"int4 in groups of {choice.group}" if isinstance(choice, _Int4) else choice
            if ref.role == "expert":
                raise StokerError(
                    f"The config names the format {name!r} for {ref.module}, which we cannot run. "
                    f"Pick one of {', '.join(FORMATS)} with --random-format."
                )
            return BF16
        return FORMATS[choice] if ref.role == "expert" or ref.cols % FORMATS[choice].col_multiple == 0 else BF16

    def _choice(self, ref: MatrixRef) -> _Choice:
        if ref.role == "float32":
            return "f32"
        if ref.role in ("embedding", "plain") or not self._settings:
            return "bf16"
        if ref.role == "table":
            return "fp8"
        excluded = ref.module in self._excluded
        named = next((choice for modules, choice in self._targets if modules and ref.module in modules), None)
        if named and not excluded:
            return named
        # ModelOpt's exclusions apply only to its own pass, so the parts of an FP8 model that it skips stay FP8.
        if ROUTER.search(ref.module) or (excluded and not (self._method == "fp8" and self._targets)):
            return "bf16"
        return next((choice for modules, choice in self._targets if not modules), None) or self._by_method(ref)

    def _by_method(self, ref: MatrixRef) -> _Choice:
        settings = self._settings
        if ref.module.rpartition(".")[2] in ("lm_head", "head") and not settings.get("lm_head"):
            return "bf16"
        match self._method:
            case "fp8" if self._fp4_experts and ref.role == "expert":
                return "mxfp4"
            case "fp8":
                return "fp8_block" if settings.get("weight_block_size") else "fp8"
            case "mxfp4":
                return "mxfp4" if ref.role == "expert" else "bf16"
            case "awq" | "gptq" if settings.get("bits", 4) != 4:
                return f"{settings['bits']}-bit {self._method}"
            case "awq" | "gptq":
                return _Int4(settings.get("group_size", 128), Kind.F16, True, bool(settings.get("desc_act")))
        return "bf16" if self._targets else str(settings.get("format") or self._method)

    @cached_property
    def _excluded(self) -> _Modules:
        """The modules that are not quantised. GPTQModel lists them as the keys of `dynamic` that start with `-:`."""
        patterns = [pattern for key in _EXCLUSIONS for pattern in self._settings.get(key) or ()]
        patterns += [f"re:{key[2:]}" for key in self._settings.get("dynamic") or () if key.startswith("-:")]
        return _Modules(patterns)

    @cached_property
    def _targets(self) -> list[tuple[_Modules | None, _Choice]]:
        """Each set of quantised modules with its format. None stands for every linear layer."""
        return [(None if "Linear" in names else _Modules(names), choice) for names, choice in self._groups()]

    def _groups(self) -> Iterator[tuple[list[str], _Choice]]:
        """Yields module patterns with their format. ModelOpt's own keys win, as its `config_groups` are less exact."""
        settings = self._settings
        if settings.get("quant_algo") == "MIXED_PRECISION":
            layers = {name: entry["quant_algo"] for name, entry in settings["quantized_layers"].items()}
            for algorithm in dict.fromkeys(layers.values()):
                yield [name for name in layers if layers[name] == algorithm], _MODELOPT.get(algorithm, algorithm)
        elif algorithm := settings.get("quant_algo"):
            yield ["Linear"], _MODELOPT.get(algorithm, algorithm)
        else:
            for group in (settings.get("config_groups") or {}).values():
                yield group["targets"], _compressed_tensors(group["weights"])


def _compressed_tensors(weights: Settings | None) -> _Choice:
    if not weights:
        return "bf16"
    kind, bits, group = weights.get("type", "int"), weights["num_bits"], weights.get("group_size") or -1
    match kind, bits, group:
        case "float", 8, -1:
            return "fp8_block" if weights.get("block_structure") else "fp8"
        case "float", 4, 16 | 32:
            return "nvfp4" if group == 16 else "mxfp4"
        case "int", 4, _:
            return _Int4(group, Kind.BF16, not weights.get("symmetric", True), weights.get("actorder") == "group")
    return f"{bits}-bit {kind}"
