"""Runs a job's tasks on each of its models, in lm_eval's own environment. One process, as importing it is slow."""

import json
import sys
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager


def evaluate(model, arguments, tasks):
    manager = TaskManager(include_defaults=False)
    report = simple_evaluate(model, arguments, tasks, task_manager=manager, bootstrap_iters=0, log_samples=True)
    return {
        name: {
            "metrics": {key: value for key, value in report["results"][name].items() if isinstance(value, float)},
            "responses": [sample["resps"] for sample in samples],
        }
        for name, samples in report["samples"].items()
    }


job, scores = map(Path, sys.argv[1:])
models = json.loads(job.read_text())["models"]
# lm_eval edits the tasks that it is given, so each model reads its own copy.
scores.write_text(json.dumps([evaluate(*model, json.loads(job.read_text())["tasks"]) for model in models]))
