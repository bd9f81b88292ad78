"""The entry point: `python -m benchmarks NAME ...` imports one module and calls its `main(argv)`."""

import sys
from importlib import import_module

# Each name has a module in this package and a summary. Only the chosen module is imported, since most need torch.
COMMANDS = {
    "inputs": ("workloads.inputs", "write the model configs and workload A's synthetic trace"),
    "recorded-trace": ("workloads.recorded", "convert a published routing trace, such as workload B's"),
    "random-gguf": ("workloads.random_gguf", "write workload G or F, a GGUF file of random weights"),
    "granite-gguf": ("peers.granite_gguf", "write workload C's model as a GGUF file"),
    "speed": ("speed.cases", "decode and prefill speed of workloads A, B, G, R and F, and of the large families"),
    "grammar": ("speed.grammar", "decode speed under a regex, a JSON schema and a strict tool"),
    "speculation": ("speed.speculation", "what lookup drafts gain with real weights, on an edit and on a story"),
    "lookup": ("speed.lookup", "how many lookup drafts a coding agent's recorded sessions would accept"),
    "prompt-attention": ("speed.prompt_attention", "a prompt's attention with ordinary, 512-wide and latent heads"),
    "hybrid-layer": ("speed.hybrid_layer", "one MoE layer, with and without overlap of the CPU and the GPU"),
    "cpu-formats": ("speed.cpu_formats", "the CPU's expert kernels in each format"),
    "ggml-kernels": ("peers.ggml_kernels", "the CPU's expert kernels against llama.cpp's, on one thread"),
    "policy": ("speed.policy", "the cache policy's misses against LRU's on recorded traces"),
    "tuning": ("tuning.cases", "what tuning the expert kernels gains"),
    "gpu-memory": ("memory.gpu", "peak memory against the plan"),
    "ranks-memory": ("memory.ranks", "the host memory of several ranks against that of one"),
    "loading": ("memory.loading", "loading a checkpoint against a plain read of its file"),
    "beyond-ram": ("memory.beyond_ram", "speed when the experts do not fit in RAM"),
    "soak": ("serving.soak", "a server under ordinary and costly clients, and its memory afterwards"),
    "growth": ("serving.growth", "the server's time and memory at a usual size and at ten times that"),
    "server-overhead": ("serving.server_overhead", "the server's time on a long conversation before its first step"),
    "freetoken": ("peers.freetoken_bench", "FreeToken on workload A or B"),
    "few-sms": ("peers.few_sms", "run a module on a part of the GPU's multiprocessors"),
    "chart": ("peers.chart", "draw the README's chart from the logs of speed and the peers"),
}


def main(argv: list[str]) -> None:
    listing = "\n".join(f"  {name:18}{summary}" for name, (_, summary) in COMMANDS.items())
    usage = f"usage: python -m benchmarks NAME [--help] ...\n\n{listing}"
    if not argv or argv[0] in ("-h", "--help"):
        print(usage)
    elif argv[0] in COMMANDS:
        import_module(f"benchmarks.{COMMANDS[argv[0]][0]}").main(argv[1:])
    else:
        sys.exit(f"There is no benchmark {argv[0]!r}.\n{usage}")


if __name__ == "__main__":
    main(sys.argv[1:])
