"""The entry point: `python -m benchmarks NAME ...` imports one module and calls its `main(argv)`."""

import sys
from importlib import import_module

# Each name has a module in this package and a summary. Only the chosen module is imported, since most need torch.
COMMANDS = {
    "inputs": ("workloads.inputs", "write the model configs and workload A's synthetic trace"),
    "recorded-trace": ("workloads.recorded", "convert a published routing trace, such as workload B's"),
    "random-gguf": ("workloads.random_gguf", "write workload G, a GGUF file of random weights"),
    "grammar": ("grammar", "decode speed under a regex, a JSON schema and a strict tool"),
    "chart": ("chart", "draw the README's chart from the logs of speed and freetoken"),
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
