"""Decides which drafters run, and which shapes a step with drafts may have."""

from collections.abc import Mapping
from dataclasses import dataclass

from stoker.options import Options
from stoker.planning.plan import Plan

# By batch size, the query lengths that get a CUDA graph. No step has more than 8 rows, so a row's logits are bitwise
# those that it has alone. A larger batch already shares the dense weights, which is most of what drafts would gain.
QUERY_LENS = {1: (2, 3, 4, 6, 8), 2: (2, 3, 4), 4: (2,)}
MAX_ROWS = max(batch * query_lens[-1] for batch, query_lens in QUERY_LENS.items())


@dataclass(frozen=True)
class Speculation:
    has_lookup: bool
    has_mtp: bool
    max_depth: int
    query_lens: Mapping[int, tuple[int, ...]]  # by batch size, both ascending
    must_repeat: bool  # whether the backend promises the same bits in every run

    def shapes_for(self, sequences: int) -> tuple[int, tuple[int, ...]]:
        """Returns the batch size to which that many sequences are padded, and its query lengths, if it has any."""
        return next((shapes for shapes in self.query_lens.items() if shapes[0] >= sequences), (sequences, ()))


def plan_speculation(options: Options, plan: Plan) -> Speculation | None:
    mode = options.speculate
    if mode == "off" or not options.draft_tokens:
        return None
    query_lens = {}
    for batch, all_lens in QUERY_LENS.items():
        enough = next((length for length in all_lens if length > options.draft_tokens), all_lens[-1])
        usable = tuple(length for length in all_lens if length <= min(enough, plan.max_step_tokens // batch))
        if usable and batch // 2 < plan.max_running_requests:
            query_lens[batch] = usable
    return Speculation(mode != "mtp", plan.has_mtp, options.draft_tokens, query_lens, plan.backend != "hybrid")
