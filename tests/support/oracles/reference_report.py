"""What a report must say, worked out from a trace alone, for the LRU policy. Nothing here comes from Stoker."""

import math
import re

import numpy as np

WINDOW = 256


def parse_reports(messages):
    """Each report's figures as they were printed, by name."""
    reports = []
    for line in (message for message in messages if message.startswith("MoE ")):
        if steps := re.match(r"MoE cache \((\d+) decode steps\)", line):
            reports.append({"steps": steps[1]})
        if line.startswith("MoE cache worst layers: "):
            reports[-1]["worst"] = line.split(": ")[1]
        else:
            reports[-1] |= dict(re.findall(r"([\w/]+)=([^,]+)", line))
    return reports


def lru(calls, slots, max_fetches=None):
    """Each call's misses and fetches. Of experts last used together, the one in the lowest slot leaves first."""
    held, last_used, counts = [None] * slots, {}, []
    for now, call in enumerate(calls):
        last_used |= dict.fromkeys(call, now)
        missing = sorted(call.keys() - set(held), key=lambda key: (-call[key], key))
        for key in missing[:max_fetches]:
            held[min(range(slots), key=lambda slot: last_used.get(held[slot], -1))] = key
        counts.append((len(missing), len(missing[:max_fetches])))
    return np.array(counts)


def belady(calls, slots):
    uses, held, counts = {}, set(), []
    for now in reversed(range(len(calls))):
        for key in calls[now]:
            uses.setdefault(key, [math.inf]).append(now)
    for call in calls:
        counts.append(len(call.keys() - held))
        for key in call:
            uses[key].pop()
        idle = sorted(held - call.keys(), key=lambda key: uses[key][-1])
        held = {*call, *idle[: slots - len(call)]}
    return np.array(counts)


def routing(experts, num_experts, slots):
    layers = experts.shape[1]
    shares = [np.sort(np.unique(experts[:, layer], return_counts=True)[1])[::-1] for layer in range(layers)]
    covering = [next(n for n in range(1, len(each) + 1) if each[:n].sum() * 10 >= each.sum() * 9) for each in shares]
    shares = [each / each.sum() for each in shares]
    return {
        "oracle_hit": f"{np.mean([each[: round(slots / layers)].sum() for each in shares]):.3f}",
        "slots/layer": f"{slots / layers:.1f}",
        "working_set": f"{np.mean(list(map(len, shares))):.1f}/{max(map(len, shares))}",
        "experts_for_90pct": f"{np.mean(covering):.1f}",
        "norm_entropy": f"{np.mean([-(each @ np.log(each)) for each in shares]) / math.log(num_experts):.3f}",
    }


def expected_reports(trace, slots, record_bytes, max_fetches):
    """All but the two times. No call may route to more than slots / 2 experts."""
    experts, step, num_experts = trace["experts"], trace["step"], int(trace["num_experts"])
    layers, steps, calls = experts.shape[1], step[-1] + 1, []
    for number in range(steps):
        for layer in range(layers):
            ids, tokens = np.unique(experts[step == number, layer], return_counts=True)
            calls.append(dict(zip((layer * num_experts + ids).tolist(), tokens.tolist(), strict=True)))
    active = np.array(list(map(len, calls))).reshape(steps, layers)
    missing, fetched = lru(calls, slots, max_fetches).T.reshape(2, steps, layers)
    sizes = {"half": slots // 2, "same": slots, "twice": min(2 * slots, layers * num_experts)}
    others = {name: lru(calls, size)[:, 0].reshape(steps, layers) for name, size in sizes.items()}

    reports = []
    for first in range(0, steps, WINDOW):
        window, end = slice(first, first + WINDOW), min(first + WINDOW, steps)
        a, m, f = active[window], missing[window], fetched[window]
        rates, tokens = m.sum(0) / a.sum(0), ((step >= first) & (step < end)).sum()
        best = belady(calls[max(0, first - WINDOW) * layers : end * layers], slots)[-a.size :]
        report = routing(experts[step < end], num_experts, slots) | {
            "steps": str(len(a)),
            "miss_rate": f"{m.sum() / a.sum():.3f}",
            "active/layer": f"{a.mean():.1f}",
            "missing/layer": f"{m.mean():.1f}",
            "worst": ", ".join(f"L{n}={rates[n]:.3f}" for n in np.argsort(-rates, kind="stable")[:5]),
            "link_MB/token": f"{f.sum() * record_bytes / 1e6 / tokens:.1f}",
            "belady_hit": f"{1 - best.sum() / a.sum():.3f}",
        }
        report["oracle_hit"] += f" (realized {1 - m.sum() / a.sum():.3f})"
        for name, size in sizes.items():
            report[f"{name}_miss_rate"] = f"{others[name][window].sum() / a.sum():.3f} ({size} slots)"
        if max_fetches is not None:
            report |= {"fetched/layer": f"{f.mean():.1f}", "cpu/layer": f"{(m - f).mean():.1f}"}
        reports.append(report)
    return reports
