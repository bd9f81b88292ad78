"""llama.cpp as the oracle for GGUF files, and as their quantiser."""

import hashlib
import json
import os
import re
import subprocess
from pathlib import Path

import gguf
import torch

from tests.support.oracles.forcing import shortfall

NEAR_TIE = 0.05  # the most by which an expert that we chose may score below one that llama.cpp would have


class LlamaCpp:
    def __init__(self, prefix, scratch):
        """`prefix` holds its bin, include and lib."""
        self._bin, self._logits = prefix / "bin", scratch / "llama_logits"
        self.server = self._bin / "llama-server"
        self.cpu_library = prefix / "lib/libggml-cpu.so"
        self._threads = os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))
        source, lib = Path(__file__).with_name("llama_logits.c"), prefix / "lib"
        _run("cc", source, "-o", self._logits, f"-I{prefix / 'include'}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lllama")

    @property
    def version(self):
        """A digest of the libraries that do its arithmetic."""
        libraries = (self._bin.parent / f"lib/lib{name}.so" for name in ("llama", "ggml-base", "ggml-cpu"))
        return hashlib.sha256(b"".join(path.read_bytes() for path in libraries)).hexdigest()

    def server_flags(self):
        usage = subprocess.run([self._bin / "llama-server", "--help"], capture_output=True, text=True, check=True)
        return set(re.findall(r"(?:^|, +)(-[\w-]+)", usage.stdout, re.MULTILINE))

    def quantise(self, source, target, name, *options):
        _run(self._bin / "llama-quantize", *options, source, target, name, self._threads)
        return target

    def importance(self, model, text):
        """The matrix of importances without which it makes none of the smallest types."""
        sample, target = model.with_suffix(".txt"), model.with_suffix(".imatrix.gguf")
        sample.write_text(text)
        options = "-c", 256, "--chunks", 2, "--no-ppl", "-t", self._threads
        _run(self._bin / "llama-imatrix", "-m", model, "-f", sample, "-o", target, *options)
        return target

    def tokenize(self, model, text):
        options = "--stdin", "--ids", "--no-escape", "--log-disable"
        return json.loads(_run(self._bin / "llama-tokenize", "-m", model, *options, stdin=text))

    def logprobs(self, model, prompts, answers, routes):
        """Runs each prompt and its answer with our `routes` for them, which are [layers, positions, K].

        Returns the distribution that each token of the answers was drawn from, as [tokens, vocabulary]. Second, it
        returns the most by which one of those routes falls short of llama.cpp's own choice, in the router's scores.
        """
        lines, forced, scores_file = [], [], self._logits.with_name("scores")
        for prompt, answer, own in zip(prompts, answers, routes, strict=True):
            tokens = prompt + answer[:-1]
            forced.append(own[:, : len(tokens)].flatten(0, 1))
            lines.append(" ".join(map(str, [len(tokens), len(prompt) - 1, *tokens, *forced[-1].flatten().tolist()])))
        data = _run(self._logits, model, self._threads, scores_file, stdin="\n".join(lines))
        logits, chosen = _floats(data, sum(map(len, answers))), torch.cat(forced)
        worst = shortfall(_floats(scores_file.read_bytes(), len(chosen)), chosen, *_expert_groups(model)).max()
        return logits.log_softmax(-1), worst


def _floats(data, rows):
    return torch.frombuffer(bytearray(data), dtype=torch.float32).view(rows, -1)


def _expert_groups(model):
    """The number of groups, and how many of them a token may use."""
    fields = gguf.GGUFReader(model).fields
    keys = (f"{fields['general.architecture'].contents()}.expert_group_{each}" for each in ("count", "used_count"))
    return [fields[key].contents() if key in fields else 1 for key in keys]


def _run(*command, stdin=""):
    done = subprocess.run(list(map(str, command)), input=stdin.encode(), capture_output=True, timeout=3600)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout
