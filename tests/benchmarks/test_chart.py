"""`python -m benchmarks chart`."""

import json
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import main

BATCHES, PROMPTS = (1, 8), (128, 1024, 8000)


def draw_chart(folder, our_cases, panels="gab"):
    ours = [{"case": case, "batch": batch, "tok_s": 300} for case in our_cases for batch in BATCHES]
    ours += [{"case": case, "tokens": tokens, "ttft_ms": 50} for case in our_cases for tokens in PROMPTS]
    files = {"ours": [*ours, {"case": "resident", "batch": 1, "tok_s": 999}]}
    for mode, tok_s, ms in (("offload", 100, 400), ("hybrid", 60, 200)):
        files[mode] = [{"batch": batch, "tok_s": [1, tok_s, 500]} for batch in BATCHES]
        files[mode] += [{"prompt": tokens, "ttft_ms": [1, ms, 900]} for tokens in PROMPTS]
    files["llama"] = [
        {"cpu_layers": 40, "tok_s": tok_s, "ttft_ms": dict.fromkeys(PROMPTS, ms)}
        for tok_s, ms in ((150, 300), (75, 100))
    ]
    for name, lines in files.items():
        (folder / name).write_text("\n".join(["Loading", "7", *map(json.dumps, lines)]))
    ours, offload, hybrid, llama = (str(folder / name) for name in files)
    logs = {"g": [llama], "a": [offload, hybrid], "b": [hybrid]}
    main(["chart", ours, *(word for name in panels for word in (f"--{name}", *logs[name]))])


def test_each_cell_is_compared_with_the_median_of_the_peers_better_mode(tmp_path, capsys):
    draw_chart(tmp_path, "gab")
    drawn = ElementTree.fromstring(capsys.readouterr().out)
    assert [float(ratio.text[:-1]) for ratio in drawn.findall(".//{*}tspan")] == [2, 2, 2, 2, 3, 4, 4, 4, 5, 4, 4, 4]
    assert [float(bar.get("width")) for bar in drawn.findall("{*}rect")][2:4] == [74, 37]


def test_a_workload_without_a_peers_log_has_no_panel(tmp_path, capsys):
    draw_chart(tmp_path, "gab", panels="a")
    drawn = ElementTree.fromstring(capsys.readouterr().out)
    assert [float(ratio.text[:-1]) for ratio in drawn.findall(".//{*}tspan")] == [3, 4, 4, 4]


def test_a_missing_figure_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"ours has no figure for B: Decode, batch 1\.$"):
        draw_chart(tmp_path, "ga")
