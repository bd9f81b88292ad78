"""Suggests the flag that was meant, for a name that is misspelt or that another engine uses."""

import difflib
from collections.abc import Collection

# The flags of llama-server, vLLM and SGLang whose work is done here by a flag with a very different name.
_OTHER_NAMES = {
    "--max-model-len": ("-c", "--ctx-size", "--context-length", "--num-ctx"),
    "--max-running-requests": ("-np", "--parallel", "--max-num-seqs"),
    "--max-step-tokens": ("-b", "-ub", "--batch-size", "--ubatch-size", "--max-num-batched-tokens"),
    "--moe-cpu-threads": ("-t", "--threads"),
    "--gpu-memory": ("-ngl", "--gpu-layers", "--n-gpu-layers", "-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe"),
    "--memory-ratio": ("--gpu-memory-utilization", "--mem-fraction-static"),
    "--kv-cache-dtype": ("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"),
    "--kv-host-memory": ("-cram", "--cache-ram"),
    "--kv-store": ("--slot-save-path",),
    "--tp-size": ("-tp", "--tensor-parallel-size", "-ts", "--tensor-split", "-sm", "--split-mode"),
    "--model": ("-m", "-hf", "--hf-repo", "--model-path"),
    "--served-model-name": ("-a", "--alias"),
    "--dialect": ("--tool-call-parser", "--reasoning-parser", "--reasoning-format"),
    "--max-tokens": ("-n",),
    "--reasoning": ("-rea", "--think"),
    "--chat-template-file": ("--chat-template",),
    "--chat-template-kwargs": ("--default-chat-template-kwargs",),
}


def closest_flag(name: str, known: Collection[str]) -> str | None:
    """Returns the flag among `known` that someone who typed `name` most likely wants."""
    name = name.lower().replace("_", "-")
    for ours, theirs in _OTHER_NAMES.items():
        if name in theirs and ours in known:
            return ours
    close = difflib.get_close_matches(name.lstrip("-"), [each[2:] for each in known if each[:2] == "--"], 1, 0.7)
    return f"--{close[0]}" if close else None
