"""Replays a coding agent's sessions through the lookup drafter and the controller, with no model.

Each assistant message counts as a model's answer, so a draft is accepted if the session has that token next. The files
are sessions of the pi agent, in its JSONL format.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks.common import Figures, print_case
from benchmarks.workloads.inputs import AGENT_TURNS
from stoker import Sampling
from stoker.chat.tokenizer import Tokenizer
from stoker.engine.request import Request
from stoker.engine.speculation.controller import Controller
from stoker.engine.speculation.costs import StepCosts, StepWork
from stoker.options import MAX_DRAFT_TOKENS
from stoker.planning.speculation import QUERY_LENS, Speculation

_TOKENIZER, _VOCAB_SIZE = "ibm-granite/granite-3.1-1b-a400m-instruct", 49155
_CONTEXT_TOKENS = 100_000  # an answer sees this many of the latest tokens
# --save-to keeps only some answers and cuts their prompts, so that `speed` ends soon. Lookup then finds a little less.
_SAVED_ONE_IN, _SAVED_CONTEXT_TOKENS = 16, 8192
_ROW_COSTS = (0.1, 0.35, 0.7)  # the time for one more row, as a share of a plain step's


def _text_of(part: dict[str, Any]) -> str:
    """Writes a call's strings as they are, as Qwen's dialect does."""
    if part["type"] != "toolCall":
        return part.get("text") or part.get("thinking") or ""
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in part["arguments"].items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={part['name']}>\n{parameters}</function>\n</tool_call>"


def _turns(session: Path, tokenizer: Tokenizer) -> Iterator[tuple[list[int], list[int]]]:
    """Yields each answer's prompt and the answer."""
    history: list[int] = []
    for line in session.read_bytes().splitlines():
        message = json.loads(line).get("message", {})
        if isinstance(parts := message.get("content"), list):
            tokens = tokenizer.encode("\n".join(map(_text_of, parts)) + "\n", 1 << 20)
            if message["role"] == "assistant" and history:
                yield history[-_CONTEXT_TOKENS:], tokens
            history += tokens


def replay(sessions: list[Path], tokenizer: Tokenizer, row_cost: float) -> Figures:
    costs, totals = StepCosts(), Counter[str]()
    costs.shares = StepWork(used_rows=row_cost, unused_rows=min(row_cost, 0.1), head_depth=0)
    controller, time = Controller(Speculation(True, False, MAX_DRAFT_TOKENS, QUERY_LENS, False), costs), 0.0
    for prompt, answer in (turn for session in sessions for turn in _turns(session, tokenizer)):
        request = Request(prompt, Sampling(), len(prompt) + len(answer), tokenizer)
        request.tokens, done = [*prompt, answer[0]], 1
        while done < len(answer):
            plan = controller.choose([request], [MAX_DRAFT_TOKENS], len(answer) - done)
            drafts = plan.drafts[0].tokens[1:][: plan.drafts[0].depth] if plan else []
            accepted = next((at for at, token in enumerate(drafts) if token != answer[done + at]), len(drafts))
            request.tokens += answer[done : done + 1 + accepted]
            done += 1 + accepted
            totals.update(steps=1, drafted=len(drafts), accepted=accepted)
            time += StepWork(len(drafts), plan.query_len - 1 - len(drafts) if plan else 0, 0).time(costs.shares)
        controller.forget(request)
    tokens = totals["steps"] + totals["accepted"]
    return {
        "row_cost": row_cost,
        "tokens": tokens,
        "tokens_per_step": round(tokens / totals["steps"], 2),
        "accepted_share": round(totals["accepted"] / max(1, totals["drafted"]), 2),
        "speed_up": round(tokens / time, 2),
    }


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sessions", nargs="+", type=Path)
    parser.add_argument("--save-to", type=Path, metavar="INPUTS", help="also write some answers there, for `speed`")
    args = parser.parse_args(argv)
    folder = Path(snapshot_download(_TOKENIZER, allow_patterns="tokenizer*"))
    tokenizer = Tokenizer(folder, _VOCAB_SIZE, set(), False)
    if args.save_to:
        turns = islice((turn for path in args.sessions for turn in _turns(path, tokenizer)), 0, None, _SAVED_ONE_IN)
        saved = [(prompt[-_SAVED_CONTEXT_TOKENS:], answer) for prompt, answer in turns]
        (args.save_to / AGENT_TURNS).write_text(json.dumps(saved))
    print_case("lookup", (replay(args.sessions, tokenizer, row_cost) for row_cost in _ROW_COSTS))
