"""Formats the statistics of a window of decode steps as log lines."""

from collections.abc import Iterator, Mapping
from typing import Any

Figures = Mapping[str, Any]

_WORST_LAYERS = 5


def report_lines(misses: Figures, layers: Figures, routing: Figures, is_hybrid: bool) -> Iterator[str]:
    """The first three arguments are the results of the `DecodeTotals` methods of the same names."""
    split = ", fetched/layer={fetched_per_layer:.1f}, cpu/layer={cpu_per_layer:.1f}" if is_hybrid else ""
    yield (
        "MoE cache ({steps} decode steps): miss_rate={miss_rate:.3f}, active/layer={active_per_layer:.1f}, "
        "missing/layer={missing_per_layer:.1f}" + split
    ).format_map(misses)

    worst = sorted((each for each in layers["per_layer"] if each["steps"]), key=lambda each: -each["miss_rate"])
    yield "MoE cache worst layers: " + ", ".join(map("L{layer}={miss_rate:.3f}".format_map, worst[:_WORST_LAYERS]))

    yield (
        "MoE routing: oracle_hit={oracle_hit_at_slots:.3f} (realized {realized:.3f}), "
        "slots/layer={slots_per_layer:.1f}, working_set={working_set_mean:.1f}/{working_set_max}, "
        "experts_for_90pct={experts_for_90pct:.1f}, norm_entropy={norm_entropy:.3f}"
    ).format(**routing, realized=1 - misses["miss_rate"])

    wait = "" if misses["wait_ms_per_token"] is None else ", miss_wait_ms/token={wait_ms_per_token:.2f}"
    yield ("MoE speed: decode_tok/s={tok_s:.1f}, link_MB/token={link_mb_per_token:.1f}" + wait).format_map(misses)

    if routing["slots"]:
        half, same, twice = map("{miss_rate:.3f} ({slots} slots)".format_map, misses["simulated"].values())
        yield (
            f"MoE what if: belady_hit={misses['belady_hit_rate']:.3f}, "
            f"half_miss_rate={half}, same_miss_rate={same}, twice_miss_rate={twice}"
        )
