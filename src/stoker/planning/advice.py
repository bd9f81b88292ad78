"""Explains why a plan does not fit, and suggests flags. Each suggestion has been planned in full and found to fit."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from stoker.errors import StokerError
from stoker.hardware.host import is_on_windows_drive
from stoker.hardware.machine import Machine
from stoker.options import Options, flag
from stoker.planning.budget import gib
from stoker.planning.plan import TOWER_PART, Plan
from stoker.planning.planner import MIN_STEP_TOKENS, TOKEN_STEP, make_plan
from stoker.planning.sizes import ModelSizes

Changes = dict[str, Any]  # new values for fields of `Options`

_MAX_MEMORY_RATIO = 0.98


@dataclass(frozen=True)
class FitAdvisor:
    """Searches for options with which the model would fit on this machine."""

    options: Options
    machine: Machine
    sizes: ModelSizes

    def refusal(self, plan: Plan) -> str:
        """Returns the error message for a plan that does not fit."""
        lines = [f"The model does not fit, with the {plan.backend} backend and a KV pool of {plan.num_tokens} tokens."]
        if self.sizes.is_dense:
            lines = [
                f"The model does not fit, with a KV pool of {plan.num_tokens} tokens. Its weights take "
                f"{gib(plan.weight_bytes)}, and a dense model has no experts to offload."
            ]
        for budget in plan.budgets:
            if not budget.fits:
                parts = ", ".join(f"{name} {gib(nbytes)}" for name, nbytes in budget.parts.items())
                lines.append(
                    f"{budget.name} memory: it needs {gib(budget.used_bytes)} and may use {gib(budget.limit_bytes)} "
                    f"({parts})."
                )
        if remedies := self.remedies(plan):
            lines += ["It would fit with any one of these:", *(f"  {flags}" for flags in remedies)]
        return "\n".join([*lines, *self._other_advice(plan)])

    def remedies(self, plan: Plan) -> list[str]:
        """Returns sets of flags, each of which makes the model fit.

        A smaller KV pool is combined with another change only if no change is enough by itself.
        """
        changes = list(self._candidate_changes(plan))
        found = [self._with_smaller_pool({}, plan), *filter(self._fits, changes)]
        if not any(found):
            found = [self._with_smaller_pool(change, plan) for change in changes]
        if self.sizes.q8_0_saves_bytes:  # it changes the answers, so it must not displace the remedies that do not
            quantised: Changes = {"dense_format": "q8_0"}
            found.append(quantised if self._fits(quantised) else self._with_smaller_pool(quantised, plan))
        found.append(larger if self._fits(larger := self._larger_budgets(plan)) else {})
        return [" ".join(f"{flag(name)} {value}" for name, value in remedy.items()) for remedy in found if remedy]

    def _candidate_changes(self, plan: Plan) -> Iterator[Changes]:
        options = self.options
        if plan.has_cache and (options.moe_cache_size or options.moe_cache_rate):
            slots = self._plan(
                {"moe_backend": plan.backend, "moe_cache_size": None, "moe_cache_rate": None}
            ).expert_slots
            rate = math.floor(1000 * slots / self.sizes.experts) / 1000
            yield {"moe_cache_size": slots} if options.moe_cache_size else {"moe_cache_rate": rate}
        if options.max_step_tokens:
            yield {"max_step_tokens": MIN_STEP_TOKENS}
        if plan.ple_backend == "pinned":
            yield {"ple_backend": "disk"}
        if options.kv_host_memory:
            yield {"kv_host_memory": 0}
        if plan.max_running_requests > 1 and self.sizes.state.fixed_bytes(1, 0):
            yield {"max_running_requests": 1}
        for backend in ("resident", "hybrid", "cpu") if plan.gpu else ("cpu",):
            if backend != plan.backend:
                yield {"moe_backend": backend}
        if plan.gpu and options.gpu_memory is None:
            yield {"memory_ratio": _MAX_MEMORY_RATIO}

    def _with_smaller_pool(self, changes: Changes, plan: Plan) -> Changes:
        """Returns `changes` together with the largest KV pool that then fits, or an empty dict if none does."""

        def with_pool(tokens: int) -> Changes:
            shorter = {"max_model_len": tokens} if (self.options.max_model_len or 0) > tokens else {}
            return changes | {"num_tokens": tokens} | shorter

        pools = range(TOKEN_STEP, min(plan.num_tokens, 1 << 40), TOKEN_STEP)  # bisect cannot index a longer range
        fitting = bisect_left(pools, True, key=lambda tokens: not self._fits(with_pool(tokens)))
        return with_pool(pools[fitting - 1]) if fitting else {}

    def _larger_budgets(self, plan: Plan) -> Changes:
        """Returns the --gpu-memory and --host-memory that the plan needs, where the user gave smaller ones."""
        budgets = {"gpu_memory": (plan.gpu, 1), "host_memory": (plan.host, self.options.tp_size)}
        return {
            name: f"{math.ceil(shares * budget.used_bytes / 2**30)}GiB"
            for name, (budget, shares) in budgets.items()
            if budget and not budget.fits and getattr(self.options, name)
        }

    def _other_advice(self, plan: Plan) -> Iterator[str]:
        """Yields hints about the model and the machine, which planning cannot try out."""
        if plan.gpu and not plan.gpu.fits:
            yield "The GPU must hold the dense weights and the KV pool; --device cpu runs without it."
        if plan.gpu and not plan.gpu.fits and TOWER_PART in plan.gpu.parts:
            yield "The vision tower needs less with a lower --image-max-tokens, and nothing with --no-vision."
        if plan.ram_slots and not plan.host.fits:
            yield "That is with the experts left on disk."
        if self.sizes.is_dense or not (plan.host.fits or plan.backend == "resident"):
            yield "A smaller quantisation of the model needs less."
        if plan.host.fits:
            return
        if self.machine.host_bytes < plan.host.used_bytes * self.options.tp_size:
            if self.machine.in_container:
                yield (
                    "A container's or a service's memory limit is what bounds this process. Raise it, as with "
                    "docker run --memory, or systemd's MemoryMax and MemoryHigh."
                )
            elif self.machine.is_wsl:
                yield (
                    "WSL2 gets half of the machine's RAM by default. Raise memory= under [wsl2] in "
                    "%UserProfile%\\.wslconfig, then run wsl --shutdown."
                )
            else:
                yield "Only free memory counts, not what other programs hold now."

    def _plan(self, changes: Changes) -> Plan:
        sizes = self.sizes.with_q8_0_dense() if "dense_format" in changes else self.sizes
        return make_plan(replace(self.options, **changes), self.machine, sizes)

    def _fits(self, changes: Changes) -> bool:
        try:
            return self._plan(changes).fits
        except StokerError:  # the change contradicts another option
            return False


def fitting_plan(options: Options, machine: Machine, sizes: ModelSizes) -> Plan:
    plan = make_plan(options, machine, sizes)
    if not plan.fits:
        raise StokerError(FitAdvisor(options, machine, sizes).refusal(plan))
    return plan


def disk_notice(plan: Plan, sizes: ModelSizes) -> str:
    """Tells the user how many experts RAM holds, for a plan whose experts stay on disk."""
    return (
        f"The experts' {gib(sizes.expert_bytes)} do not fit in RAM. It keeps {plan.ram_slots} of {sizes.experts} "
        f"({plan.ram_slots / sizes.experts:.1%}), and the others are read from disk as needed, which is slower."
    )


def ignored_flags_warning(options: Options, sizes: ModelSizes) -> str | None:
    """Names the flags for experts that a dense model ignores. They may come from a config file for all models."""
    defaults = vars(Options())
    changed = [name for name, value in vars(options).items() if name.startswith("moe_") and value != defaults[name]]
    ignored = [flag(name) for name in changed if name != "moe_cpu_threads"]  # those threads run the dense layers too
    return f"This model has no experts, so it ignores {', '.join(ignored)}." if sizes.is_dense and ignored else None


def loading_warning(name: str, options: Options, machine: Machine) -> str | None:
    """Returns a warning if the model would load slowly from where it is stored."""
    path = Path(name.strip()).expanduser()
    path = path if path.exists() else Path(constants.HF_HUB_CACHE)
    if machine.is_wsl and not options.random_weights and is_on_windows_drive(path):
        return f"{path} is on a Windows drive, which WSL2 reads slowly. The model loads faster from a folder under ~."
    return None
