"""Makes a model of transformers repeat an engine's discrete choices, and measures how good those choices were."""

from contextlib import ExitStack
from itertools import combinations

import torch
from torch.overrides import TorchFunctionMode

from tests.support.oracles.recording import UNKNOWN

_CHOOSERS = {"routes": "Router", "selections": "Indexer"}  # how the names of transformers' classes end


def forced_forward(model, tokens, run):
    """Returns the logits after each token, with the choices of `run` if there is one.

    It also returns, for each (kind, layer) that was forced, the model's own scores and the choices, by position.
    """
    forcers = {}
    with ExitStack() as hooks, torch.no_grad():
        for kind, suffix in _CHOOSERS.items():
            if not run or (choices := run.choices(kind)) is None:
                continue
            modules = [module for module in model.modules() if type(module).__name__.endswith(suffix)]
            for layer, (module, chosen) in enumerate(zip(modules, choices[:, : len(tokens)], strict=True)):
                forcer = forcers[kind, layer] = _Forcer(chosen.to(model.device))
                module.forward = forcer.around(module.forward)
                hooks.callback(delattr, module, "forward")
        logits = model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
    # A router that looks its experts up by token takes no top-k, so there is nothing to force.
    return logits, {
        key: (forcer.scores, forcer.chosen.cpu()) for key, forcer in forcers.items() if forcer.scores is not None
    }


class _Forcer(TorchFunctionMode):
    """Inside one router or indexer, `topk` over the candidates returns the chosen ones, with their true values."""

    def __init__(self, chosen):
        super().__init__()
        self.chosen, self.scores = chosen, None

    def around(self, forward):
        def forced(*arguments, **keywords):
            with self:
                return forward(*arguments, **keywords)

        return forced

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function not in (torch.topk, torch.Tensor.topk):
            return function(*arguments, **keywords)
        scores, *rest = arguments
        if self.scores is None:  # A router with groups begins with a top-k inside each group, over all its scores.
            self.scores = scores.reshape(len(self.chosen), -1).float().cpu()
        if scores.shape[-1] != self.scores.shape[1]:  # This call chooses groups, which the forced experts override.
            return function(*arguments, **keywords)
        wanted = _as_mask(self.chosen, self.scores.to(scores.device)).view(scores.shape)
        indices = function(scores.masked_fill(wanted, torch.inf), *rest, **keywords).indices
        return torch.return_types.topk((scores.gather(-1, indices), indices))


def _as_mask(chosen, scores):
    """Returns True at the chosen candidates. An indexer scores the keys that a token cannot see as minus infinity."""
    candidates = torch.arange(scores.shape[1], device=scores.device)
    return (chosen[..., None] == candidates).any(1) & (scores > -torch.inf)


def shortfall(scores, chosen, groups=1, kept_groups=1):
    """Returns, for each position, how far the worst chosen candidate scores below the best one left out.

    It is 0 for the true top-k. With DeepSeek's groups of experts, it is the least over all the sets of groups that
    could have been kept, where a set's own shortfall among the groups counts too.
    """
    if not scores.shape[1]:
        return scores.new_zeros(len(scores))
    mask = _as_mask(chosen, scores)
    if groups == 1:
        found = _gap(scores, mask)
    else:
        group_scores = scores.unflatten(1, (groups, -1)).topk(2).values.sum(2)
        found = scores.new_full((len(scores),), torch.inf)
        for kept in combinations(range(groups), kept_groups):
            is_kept = torch.isin(torch.arange(groups), torch.tensor(kept))
            allowed = is_kept.repeat_interleave(scores.shape[1] // groups)
            among_experts = _gap(scores.masked_fill(~allowed, -torch.inf), mask)
            found = found.minimum(among_experts.maximum(_gap(group_scores, is_kept) / 2))  # a sum of two scores
    return found.masked_fill(chosen[:, 0] == UNKNOWN, 0)


def _gap(scores, mask):
    best_left_out = scores.masked_fill(mask, -torch.inf).amax(1)
    worst_chosen = scores.masked_fill(~mask, torch.inf).amin(1)
    gap = best_left_out - worst_chosen
    return gap.masked_fill(best_left_out <= worst_chosen, 0).masked_fill(worst_chosen == -torch.inf, torch.inf)
