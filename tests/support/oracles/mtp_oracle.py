"""transformers' `MtpModel` as the oracle for an MTP head, and a way to run one of ours without an engine."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from stoker.experts.bank import ExpertBank
from stoker.experts.schedule import ResidentSchedule
from stoker.hardware.arena import Arena
from stoker.kernels import kernels_for
from stoker.kernels.ops import Batch
from stoker.layers.forward_context import ForwardContext
from stoker.layers.ranks import Ranks
from stoker.state.layout import pages_for
from stoker.state.pages import NewPages
from stoker.state.pool import StatePool
from tests.support.models.heads import declare_head
from tests.support.oracles.forcing import forced_forward
from tests.support.oracles.recording import UNKNOWN

_TOKENS = 256


class Draft(NamedTuple):
    logits: torch.Tensor
    hidden: torch.Tensor
    choices: dict[str, torch.Tensor]  # the token's "routes", and its "selections" if the head has an indexer


class OneSequence:
    """Loads a described model, and runs it and its head on one sequence. All its state starts as NaN."""

    def __init__(self, description):
        self.model, weights = description.model, description.weights
        self.device, layout, layers = weights.device, self.model.state_layout, weights.expert_layers
        self.kernels = kernels_for(self.device, 1)
        nbytes = pages_for(_TOKENS) * layout.page_bytes + layout.fixed_bytes(1, _TOKENS) + weights.expert_bytes
        arena = Arena(self.device, nbytes)
        arena.memory.fill_(0xFF)
        self.pool = StatePool(self.device, arena, layout, _TOKENS, 1, _TOKENS, _TOKENS)
        self.pool.map_pages(0, NewPages(0, self.pool.page_ids), None)
        self.is_dense = not layers
        start = 0 if self.is_dense else arena.take(1, weights.expert_bytes).start
        self.bank = ExpertBank([layer.layout for layer in layers], weights.experts_per_layer, arena.memory, start)
        weights.allocate_dense()
        if weights.large_table_bytes:
            weights.allocate_large_tables(arena.memory.new_empty(weights.large_table_bytes))
        weights.load_dense(lambda nbytes: None)
        self.bank.load(layers, weights.source, lambda nbytes: None)

    def context(self, tokens, start):
        def ints(values):
            return torch.tensor(values, dtype=torch.int32, device=self.device.torch)

        count, is_decode = len(tokens), int(len(tokens) == 1)
        positions = ints(range(start, start + count))
        fields = ints(tokens), positions, positions, ints([0] * count), ints([0, count]), ints([-1] * count)
        batch, experts = Batch(*fields, is_decode, is_decode, count), ResidentSchedule(self.kernels, self.bank)
        return ForwardContext(self.kernels, Ranks(self.kernels), batch, self.pool.layers, experts, None, None)

    def hidden(self, tokens):
        """Runs the model on a whole prompt, and returns what the head reads of each token."""
        return self.model.mtp.hidden(self.kernels, self.model.forward(self.context(tokens, 0)))

    def draft(self, token, position, hidden):
        context, choices, select = self.context([token], position), {}, self.kernels.latent.select

        def run(layer, routed, *arguments):
            choices["routes"] = routed.routes[0].cpu()
            context.experts.run(layer, routed, *arguments)

        def select_and_record(_, *arguments):
            choices["selections"] = (selected := select(*arguments))[0, :-1].cpu()
            return selected

        with patch.object(type(self.kernels.latent), "select", select_and_record):
            logits, hidden = self.model.mtp.draft(replace(context, experts=SimpleNamespace(run=run)), hidden[None])
        return Draft(logits[0], hidden[0], choices)


class ReferenceHead(torch.nn.Module):
    """A checkpoint's head, as transformers loads it from the published names."""

    def __init__(self, folder, dtype):
        super().__init__()
        main = declare_head(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))
        # transformers finds DeepSeek's and GLM's heads by the published models' numbers of layers.
        main._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{main.config.num_hidden_layers}\."]
        self.head, self.device, self._dtype = MtpModel.from_pretrained(main).to(dtype), main.device, dtype
        self._main = [main]  # in a list, so that its routers are not taken for the head's

    @torch.no_grad()
    def hidden(self, tokens):
        """Returns what the head is trained on: the output of the model's last norm, or else its last streams."""
        model = self._main[0].get_decoder()
        with _outputs_of(getattr(model, "norm", model.layers[-1])) as kept:
            model(torch.tensor([tokens]), use_cache=False)
        return kept[0][0].float()

    def drafts(self, tokens, hidden, choices):
        """Returns the logits and the next depth's hidden state for each token, and the scores of forced choices.

        Row i of `hidden` goes with token i. `choices` maps positions to the `Draft.choices` that are to be repeated.
        """

        def by_position(kind):
            if not (known := {position: each[kind] for position, each in choices.items() if kind in each}):
                return None
            unknown = torch.full_like(next(iter(known.values())), UNKNOWN)
            return torch.stack([known.get(position, unknown) for position in range(len(tokens))])[None]

        self._hidden = hidden.cpu().to(self._dtype)[None]
        logits, scores = forced_forward(self, tokens, SimpleNamespace(choices=by_position))
        return logits.float(), self._next_hidden[0].float(), scores

    def forward(self, ids, use_cache):
        layer = self.head.layers[0]
        with _outputs_of(getattr(layer, "post_norm", layer.mtp_block)) as kept:  # several streams are all passed on
            x = self.head.forward_layer(0, self._hidden, torch.arange(ids.shape[1])[None], None, input_ids=ids)
        [self._next_hidden] = kept
        return SimpleNamespace(logits=self.head.shared_head(x))


@contextmanager
def _outputs_of(module):
    kept = []
    with module.register_forward_hook(lambda module, inputs, output: kept.append(output)):
        yield kept
