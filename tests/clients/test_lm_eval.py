"""lm_eval's `local-completions` model, through the server, against its own `hf` model on the same weights."""

import json
from pathlib import Path

import pytest

from tests.server.conftest import serving

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"question": "Which is a metal?", "choices": ["tin", "oak wood", "a wool scarf"], "answer": 0},
    {"question": "What do bees make?", "choices": ["glass beads", "honey", "rope"], "answer": 1},
    {"question": "Where is Łódź?", "choices": ["日本", "Perú 🦙", "Polska"], "answer": 2},
    {"question": "What is 12 times 12?", "choices": ["144", "1212", "24"], "answer": 0},
    {"question": "What melts in the sun?", "choices": ["a brick", "an ice cube", "sand"], "answer": 1},
    {"question": "Which one can fly?", "choices": ["a carp", "a mole", "a swift"], "answer": 2},
]
PROMPT = "Question: {{question}}\nAnswer:"
TASKS = {  # one of each kind of request that the harness makes
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": PROMPT,
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} {{choices | join(', ')}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": PROMPT,
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["\n", "ing"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def numbers(responses):
    """Flattens responses to their log-likelihoods, each with whether the text is the greedy one."""
    return [each for [response] in responses for each in (response if isinstance(response, list) else [response])]


def test_scores_equal_those_of_the_hf_model(installed, python, project, tiny_chat_model):
    program = installed("lm_eval/installed").parent / "bin/python"
    (project / "questions.json").write_text(json.dumps(QUESTIONS))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "questions.json"}}, "test_split": "test"}
    with serving(tiny_chat_model, api_key="sesame") as running:
        url = f"{running.client.base_url}completions"
        job = {
            "tasks": [{"task": name, **data, **task} for name, task in TASKS.items()],
            "models": [
                ["hf", f"pretrained={tiny_chat_model},dtype=float32,device=cpu"],
                ["local-completions", f"base_url={url},model={tiny_chat_model},max_length=512,batch_size=4"],
            ],
        }
        (project / "job.json").write_text(json.dumps(job))
        user = Path(__file__).parents[1] / "support/lm_eval_user.py"
        variables = {"HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1", "OPENAI_API_KEY": "sesame"}
        python(user, "job.json", "scores.json", program=program, **variables)
    theirs, ours = json.loads((project / "scores.json").read_text())

    for task in ("choose", "read"):
        assert len(ours[task]["responses"]) == len(QUESTIONS)
        for got, wanted in zip(ours[task]["responses"], theirs[task]["responses"], strict=True):
            assert numbers(got) == pytest.approx(numbers(wanted), abs=0.1)  # the rounding of many tokens adds up
    assert ours["write"]["responses"] == theirs["write"]["responses"]
    for task in TASKS:
        assert ours[task]["metrics"] == pytest.approx(theirs[task]["metrics"], rel=1e-3)
