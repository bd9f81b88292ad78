"""benchmarks/chart.py."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "chart.py"
BATCHES, PROMPTS = (1, 8), (128, 1024, 8000)


def chart(folder, our_cases):
    ours = [{"case": case, "batch": batch, "tok_s": 300} for case in our_cases for batch in BATCHES]
    ours += [{"case": case, "tokens": tokens, "ttft_ms": 50} for case in our_cases for tokens in PROMPTS]
    files = {"ours": [*ours, {"case": "resident", "batch": 1, "tok_s": 999}]}
    for mode, tok_s, ms in (("offload", 100, 400), ("hybrid", 60, 200)):
        files[mode] = [{"batch": batch, "tok_s": [1, tok_s, 500]} for batch in BATCHES]
        files[mode] += [{"prompt": tokens, "ttft_ms": [1, ms, 900]} for tokens in PROMPTS]
    for name, lines in files.items():
        (folder / name).write_text("\n".join(["Loading", "7", *map(json.dumps, lines)]))
    command = sys.executable, SCRIPT, "ours", "--a", "offload", "hybrid", "--b", "hybrid"
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def test_each_cell_is_held_against_the_peers_better_median(tmp_path):
    drawn = ElementTree.fromstring(chart(tmp_path, "ab").stdout)
    assert [float(each.text[:-1]) for each in drawn.findall(".//{*}tspan")] == [3, 3, 4, 4, 4, 5, 5, 4, 4, 4]
    assert [float(each.get("width")) for each in drawn.findall("{*}rect")][2:4] == [135, 45]


def test_a_missing_figure_is_named(tmp_path):
    assert chart(tmp_path, "a").stderr == "ours has no figure for B: Decode, batch 1.\n"
