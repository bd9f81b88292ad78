"""llama.cpp as the oracle for GGUF files, and as their quantiser."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import torch


class LlamaCpp:
    def __init__(self, prefix, scratch):
        """`prefix` holds its bin, include and lib."""
        self._bin, self._logits = prefix / "bin", scratch / "llama_logits"
        self._threads = os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))
        source, lib = Path(__file__).with_name("llama_logits.c"), prefix / "lib"
        _run("cc", source, "-o", self._logits, f"-I{prefix / 'include'}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lllama")

    @property
    def version(self):
        """A digest of the libraries that do its arithmetic."""
        libraries = (self._bin.parent / f"lib/lib{name}.so" for name in ("llama", "ggml-base", "ggml-cpu"))
        return hashlib.sha256(b"".join(path.read_bytes() for path in libraries)).hexdigest()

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

    def logprobs(self, model, prompts, answers):
        """[tokens of all answers, vocabulary]: the distribution that each was drawn from."""
        lines = [
            [len(prompt) + len(answer) - 1, len(prompt) - 1, *prompt, *answer[:-1]]
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        data = _run(self._logits, model, self._threads, stdin="\n".join(" ".join(map(str, line)) for line in lines))
        return torch.frombuffer(bytearray(data), dtype=torch.float32).view(sum(map(len, answers)), -1).log_softmax(-1)


def _run(*command, stdin=""):
    done = subprocess.run(list(map(str, command)), input=stdin.encode(), capture_output=True, timeout=3600)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout
