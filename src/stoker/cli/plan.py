"""`stoker plan`: shows what would go where in memory."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from stoker.cli.engine_flags import ModelArgument, ModelFlag, pick_model, with_engine_flags
from stoker.options import Options
from stoker.planning.machine_flags import MachineFlags

if TYPE_CHECKING:
    from stoker.planning.plan import Plan
    from stoker.planning.preview import Preview, Speed
    from stoker.planning.speed import SpeedEstimate


@with_engine_flags
def plan(
    options: Options,
    machine: MachineFlags,
    model: ModelArgument = None,
    model_flag: ModelFlag = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")] = False,
) -> None:
    """Show what would go where in memory, and the expected speed. It downloads no weights.

    MODEL may also be a config file. --card and --ram, or --gpu-memory and --host-memory, ask about another machine.
    """
    model = pick_model(model, model_flag)
    from stoker.planning.preview import preview

    result = preview(model, options, machine)
    for warning in result.warnings:
        typer.echo(warning, err=True)
    if as_json:
        print(json.dumps(_as_object(result)), flush=True)
    else:
        _print_report(result)


def _as_object(result: "Preview") -> dict[str, Any]:
    plan = result.plan
    return {
        "fits": plan.fits,
        "device": result.machine.name,
        "sized_from": "config" if result.sized_from_config else "checkpoint",
        "backend": plan.backend,
        "expert_slots": plan.expert_slots,
        "spare_slots": plan.spare_slots,
        "ram_slots": plan.ram_slots,
        "experts": result.sizes.experts,
        "num_tokens": plan.num_tokens,
        "max_model_len": plan.max_model_len,
        "max_step_tokens": plan.max_step_tokens,
        "max_running_requests": plan.max_running_requests,
        "cpu_threads": plan.cpu_threads,
        "ple_backend": plan.ple_backend,
        "mtp": _mtp_bytes(result) if plan.has_mtp else None,
        "gpu_bytes": max(rank.gpu.used_bytes if rank.gpu else 0 for rank in result.ranks),
        "host_bytes": sum(rank.host.used_bytes for rank in result.ranks),
        "kv_host_bytes": sum(rank.kv_host_bytes for rank in result.ranks),
        **_budgets(plan),
        "ranks": [{"expert_slots": rank.expert_slots, **_budgets(rank)} for rank in result.ranks],
        "estimate": result.speed and _speed_object(result.speed),
        "refusal": result.refusal,
        "remedies": result.remedies,
        "hint": result.hint,
    }


def _mtp_bytes(result: "Preview") -> dict[str, int]:
    """Returns what the MTP head adds to the parts of one rank's plan."""
    from stoker.state.layout import pages_for

    both, own = result.sizes, result.sizes.without_mtp()
    return {
        "dense weights": both.dense_bytes - own.dense_bytes,
        "experts": both.expert_bytes - own.expert_bytes,
        "KV pool": pages_for(result.plan.num_tokens) * (both.state.page_bytes - own.state.page_bytes),
    }


def _speed_object(speed: "Speed") -> dict[str, Any]:
    from stoker.planning.speed import DECODE_RANGE, FIRST_TOKEN_RANGE

    return asdict(speed.short) | {
        "tok_s_range": [speed.short.tok_s * share for share in DECODE_RANGE],
        "full_context_tok_s": speed.full_context_tok_s,
        "full_context_tok_s_range": [speed.full_context_tok_s * share for share in DECODE_RANGE],
        "prompt_tokens": speed.prompt_tokens,
        "first_token_s": speed.first_token_s,
        "mtp_gain": speed.mtp_gain,
        "first_token_s_range": [speed.first_token_s * share for share in FIRST_TOKEN_RANGE],
    }


def _budgets(plan: "Plan") -> dict[str, Any]:
    return {
        "gpu": plan.gpu and {"limit_bytes": plan.gpu.limit_bytes, "parts": plan.gpu.parts},
        "host": {"limit_bytes": plan.host.limit_bytes, "parts": plan.host.parts},
    }


def _print_report(result: "Preview") -> None:
    from stoker.planning.advice import disk_notice
    from stoker.planning.budget import gib

    plan, console = result.plan, Console(markup=False, highlight=False, soft_wrap=True)
    per_rank = f" for each of {len(result.ranks)} ranks" * (len(result.ranks) > 1)
    kind = "dense model" if result.sizes.is_dense else f"{plan.backend} backend"
    console.print(f"{result.machine.name}, {kind}, {plan.cpu_threads} CPU threads{per_rank}")
    if plan.expert_slots:
        share = plan.expert_slots / result.sizes.experts
        more = f", and {plan.spare_slots} more while contexts are short" if plan.spare_slots else ""
        console.print(f"Expert slots: {plan.expert_slots} for {result.sizes.experts} experts ({share:.1%}){more}")
    console.print(f"Context: {plan.max_model_len} tokens, pool of {plan.num_tokens}, steps of {plan.max_step_tokens}")
    console.print(f"Requests at once: {plan.max_running_requests}")
    console.print(_memory_table(result.ranks))
    if plan.has_mtp:
        parts = ", ".join(f"{name} {gib(nbytes)}" for name, nbytes in _mtp_bytes(result).items())
        console.print(f"That includes the MTP head{per_rank}: {parts}. --speculate lookup leaves it out.")
    if result.leaves_mtp_out:
        console.print("The model's MTP head is left out. --speculate mtp loads it.")
    if result.sized_from_config:
        console.print("Sizes come from the config alone; no weights were read or downloaded.")
    if plan.ple_backend == "disk":
        console.print("The n-gram table stays on disk. Each token waits for its rows, which the estimate leaves out.")
    if plan.ram_slots and plan.fits:
        console.print(disk_notice(plan, result.sizes))
    console.print(_describe_speed(result.speed, plan) if result.speed else result.refusal)
    if result.hint:
        console.print(result.hint)


def _memory_table(ranks: Sequence["Plan"]) -> Table:
    from stoker.planning.budget import gib

    headers = [f"Rank {rank}" for rank in range(len(ranks))] if len(ranks) > 1 else ["Size"]
    table = Table("Where", "What", *(Column(header, justify="right") for header in headers))
    for budgets in zip(*(plan.budgets for plan in ranks), strict=True):
        for index, name in enumerate(dict.fromkeys(name for budget in budgets for name in budget.parts)):
            table.add_row("" if index else budgets[0].name, name, *(gib(rank.parts.get(name, 0)) for rank in budgets))
        total = f"total, of {', '.join(dict.fromkeys(gib(rank.limit_bytes) for rank in budgets))}"
        style = "bold" if all(rank.fits for rank in budgets) else "bold red"
        table.add_row("", total, *(gib(rank.used_bytes) for rank in budgets), style=style, end_section=True)
    return table


def _describe_speed(speed: "Speed", plan: "Plan") -> str:
    from stoker.planning.speed import DECODE_RANGE, FIRST_TOKEN_RANGE

    full_context = _about(speed.full_context_tok_s, "tok/s", DECODE_RANGE)
    lines = [
        f"It fits. Estimated decode speed: {_about(speed.short.tok_s, 'tok/s', DECODE_RANGE)} for one short request.",
        f"At the full context of {plan.max_model_len} tokens: {full_context}.",
        f"First token of a {speed.prompt_tokens}-token prompt: {_about(speed.first_token_s, 's', FIRST_TOKEN_RANGE)}.",
    ]
    if speed.mtp_gain:
        lines.append(
            f"On code, the MTP head's drafts would make decode about {speed.mtp_gain:.1f} times as fast as that."
        )
    if (pinned := speed.short.pinned_share) < 1:
        lines.append(
            f"The driver is expected to leave {1 - pinned:.0%} of the experts unpinned, and their misses cost more. "
            "`stoker doctor --pinning` finds its limit, for --pinned-memory."
        )
    return "\n".join([*lines, *_sources(speed.short, plan)])


def _about(figure: float, unit: str, shares: tuple[float, float]) -> str:
    middle, low, high = (f"{float(f'{figure * share:.2g}'):g}" for share in (1, *shares))
    return f"about {middle} {unit} ({low} to {high})"


def _sources(estimate: "SpeedEstimate", plan: "Plan") -> Iterator[str]:
    """Says which figures the estimates rest on, and which of those were measured."""
    rates = estimate.rates
    used = [f"GPU {rates.gpu_gb_s:g} GB/s"] if plan.gpu else []
    if plan.gpu and plan.has_cache:
        used.append(f"link {rates.link_gb_s:g} GB/s")
    if not plan.gpu or plan.backend in ("hybrid", "cpu"):
        used.append(f"CPU {rates.cpu_gb_s:g} GB/s")
    measured, assumed = (used, []) if estimate.calibrated else ([], used)
    if plan.gpu:
        assumed.append(f"prompts at {rates.gpu_tflops:g} TFLOPS")
    if estimate.miss_rate is not None:
        assumed.append(f"miss rate {estimate.miss_rate:.0%}")
    if estimate.disk_gb_s:
        assumed.append(f"disk {estimate.disk_gb_s:g} GB/s for {estimate.disk_miss_rate:.0%} of routed experts")
    for source, figures in (("Measured on this machine", measured), ("Assumed, not measured", assumed)):
        if figures:
            yield f"{source}: {', '.join(figures)}."
