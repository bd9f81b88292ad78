"""A reference for the expert cache and the hybrid schedule: sequential plain Python, with no tables on the device."""

from collections import Counter
from dataclasses import replace

import torch

from stoker.experts.policy import score_tables
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.ops import Routed, Slots
from stoker.kernels.placement import COPIED, COPY_UNIT, COUNTERS, SplitRule


class ReferenceCache:
    def __init__(self, layers, size, policy):
        self.gain, self.lift = score_tables(policy, layers)
        self.clock = 1 + len(self.lift)
        self.scores = {}  # by (layer, expert)
        self.held = [None] * size
        self.promoted, self.unpromoted_bytes = None, 0
        self.counters = [[0] * COUNTERS for _ in range(layers)]

    def score(self, key):
        return 0 if key is None else self.scores.get(key, 1)

    def assign(self, layer, ids, rule, scored_tokens=None, slices=1, idle=0, record=1, is_prefetch=False):
        """Applies the rules of `kernels/placement.py`. `idle` and `record` are in bytes.

        Returns {expert: slot} for the experts that the device runs, the (expert, slot) copies, and
        {expert: slices on the device} for an expert that is split with the CPU.
        """
        self.clock += not is_prefetch
        scored = [] if is_prefetch else ids[-(scored_tokens or 0) :]
        rule = SplitRule(max_fetches=idle // record) if is_prefetch else rule
        tokens = Counter((layer, expert) for row in ids for expert in row if expert >= 0)
        if is_prefetch:
            tokens = Counter((layer, e) for row in ids for rank, e in enumerate(row) for _ in row[rank:] if e >= 0)
        for key, uses in Counter((layer, e) for row in scored for e in row if e >= 0).items():
            old, fresh = self.score(key), self.clock + self.gain[min(uses, len(self.gain) - 1)]
            self.scores[key] = max(old, fresh) + self.lift[min(abs(old - fresh), len(self.lift) - 1)]
        slots = {key[1]: self.held.index(key) for key in tokens if key in self.held}
        misses = sorted(set(tokens) - set(self.held), key=lambda key: (-min(tokens[key], 127), -self.score(key), key))
        copies, fetched_slices = [], Counter()  # by expert

        def link_is_sooner(key):
            others = [each for each in fetched_slices if each != key]
            cost = {each: max(rule.cpu_cost, rule.cpu_token_cost * tokens[each]) for each in misses}
            cpu_time = rule.cpu_start_cost * slices + sum(
                cost[each] * (slices - fetched_slices[each]) for each in misses
            )
            allowed = len(others) < rule.max_fetches and all(fetched_slices[each] == slices for each in others)
            return allowed and rule.link_cost * (fetched_slices.total() + 1) < cpu_time

        promotes = idle and not is_prefetch and not self.unpromoted_bytes
        spared = {self.promoted} if self.unpromoted_bytes else set()
        spared |= {key for key in self.held if is_prefetch and key and key[0] == layer - 1}
        for key in misses:
            free = [slot for slot, held in enumerate(self.held) if held not in tokens and held not in spared]
            if not free:
                break
            victim = min(free, key=lambda slot: self.score(self.held[slot]))
            while fetched_slices[key] < slices and link_is_sooner(key):
                fetched_slices[key] += 1
            if fetched_slices[key]:
                slots[key[1]] = victim
                self.held[victim] = key if fetched_slices[key] == slices else None
                copies.append((key[1], victim))
            if fetched_slices[key] < slices:
                if promotes:
                    self.held[victim] = self.promoted = key
                    self.unpromoted_bytes = record - record // slices * fetched_slices[key]
                break
        copied = record // slices * fetched_slices.total() + min(self.unpromoted_bytes, idle) * (not is_prefetch)
        self.counters[layer][COPIED] += copied // COPY_UNIT
        if not is_prefetch:
            self.unpromoted_bytes = max(0, self.unpromoted_bytes - idle)
            for index, count in enumerate((len(tokens), len(misses), len(fetched_slices))):
                self.counters[layer][index] += count
        return slots, copies, {key[1]: count for key, count in fetched_slices.items() if count < slices}

    def assert_matches(self, tables, counters):
        layers, experts = tables.slot_of.shape
        keys = [[(layer, expert) for expert in range(experts)] for layer in range(layers)]
        assert tables.owners.tolist() == [-1 if key is None else key[0] * experts + key[1] for key in self.held]
        assert tables.slot_of.tolist() == [[self.held.index(k) if k in self.held else -1 for k in row] for row in keys]
        assert tables.scores.tolist() == [[self.score(key) for key in row] for row in keys]
        assert tables.slot_scores.tolist() == [self.score(key) for key in self.held]
        assert tables.clock.item() == self.clock
        assert counters.tolist() == self.counters


class ReferenceSchedule:
    """Shares only the expert kernels with the product. Those have tests of their own."""

    def __init__(self, kernels, device, bank, size, policy, rule, idle_bytes=0):
        self.idle_bytes = idle_bytes
        self.kernels, self.cpu, self.bank, self.rule = kernels, CpuKernels(1), bank, rule
        self.cache = ReferenceCache(len(bank.layouts), size, policy)
        self.memory = torch.zeros(size, bank.slot_bytes, dtype=torch.uint8, device=device)

    def run(self, layer, routed):
        """Returns the layer's output and its rewritten routes, both on the CPU."""
        layout, ids = self.bank.layouts[layer], routed.routes.cpu()
        idle = self.idle_bytes * (10**9 if layer == len(self.bank.layouts) - 1 else 1)
        slices = layout.slices if self.rule.shares else 1
        slots, copies, shared = self.cache.assign(
            layer, ids.tolist(), self.rule, None, slices, idle, layout.record_bytes
        )
        for expert, slot in copies + [
            (key[1], slot) for slot, key in enumerate(self.cache.held) if key and key[0] == layer
        ]:
            self.memory[slot, : layout.record_bytes] = self.bank.record(layer, expert)
        routes = ids.clone().apply_(lambda expert: slots.get(expert, -1))

        on_device = replace(routed, routes=routes.to(routed.x.device))
        rest = ids.clone().apply_(lambda expert: -1 if expert in slots and expert not in shared else expert)
        on_cpu = Routed(routed.x.cpu(), rest, routed.weights.cpu(), routed.weight_on_input)
        for expert, count in shared.items():
            on_device = replace(on_device, share=routed.routes.new_tensor([slots[expert], 0, count]))
            on_cpu = replace(on_cpu, share=ids.new_tensor([expert, count, layout.slices]))

        rows, cpu_rows = (each.x.new_zeros(*ids.shape, layout.hidden) for each in (on_device, on_cpu))
        cached = Slots(self.memory.flatten(), (torch.arange(len(self.memory)) * self.bank.slot_bytes).to(rows.device))
        self.kernels.experts(on_device, layout, cached, None, rows)
        self.cpu.experts(on_cpu, layout, self.bank.layer(layer), None, cpu_rows)
        return sum(torch.stack([rows.cpu(), cpu_rows], 2).flatten(1, 2).float().unbind(1)), routes
