#!/usr/bin/env bash
# Four things that Stoker does, shown with no GPU. `make demo` runs it. Usage: demo.sh MODEL, with stoker on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

model=${1:?Name a model.}
store=$(mktemp -d)
trap 'rm -rf "$store"' EXIT

# Prints a command as it could be typed, and runs it.
show() {
    local word typed=
    for word; do
        [[ $word == *' '* ]] && word="\"$word\""
        typed+=" $word"
    done
    printf '\n$%s\n' "$typed"
    "$@" 2>&1
}

ask_about_the_licence() {
    head -n 65 LICENSE | show stoker run "$model" "What is this text called?" --device cpu --kv-store "$store" \
        --temperature 0 --max-tokens 24
}

echo "== 1. A report on the expert cache. The CPU stands in for a GPU that holds 40% of the experts."
show stoker run "$model" "Explain why the sky is blue." --device cpu --moe-cache-rate 0.4 --moe-collect-stats \
    --temperature 0 --max-tokens 64 </dev/null

echo
echo "== 2. Context that survives a restart. The licence's first page is piped in, computed, and saved to a folder."
ask_about_the_licence
echo
echo "A new process finds it there. Compare the two Prefill lines, which count the tokens that were computed."
ask_about_the_licence

echo
echo "== 3. The plan for a model of 35 billion weights on a card of 8 GB, from its config alone."
show stoker plan examples/qwen3.6-35b-a3b.json --gpu-memory 8GiB --host-memory 32GiB --num-tokens 32768

echo
echo "== 4. A picture, described by a small vision model. It is docs/page.png, a screenshot of Stoker's own page."
show stoker run HuggingFaceTB/SmolVLM-256M-Instruct "Describe this image briefly." --image docs/page.png --device cpu \
    --image-max-tokens 320 --temperature 0 --max-tokens 48 </dev/null
