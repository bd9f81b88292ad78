#!/usr/bin/env bash
# Installs Stoker as a user would, each way into a new environment outside the checkout, and runs two real models.
# Usage: check-install.sh [sdist] [wheel] [git]. The first two hold the working tree, and git the last commit.
# PYTHON and TORCH_INDEX are as for make.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
model=ibm-granite/granite-3.1-1b-a400m-instruct
vision_model=HuggingFaceTB/SmolVLM-256M-Instruct
torch=torch==2.13.0

fail() {
    echo "Failed: $1" >&2
    exit 1
}

(($#)) || set -- sdist wheel git
for way; do
    [[ $way =~ ^(sdist|wheel|git)$ ]] || fail "name sdist, wheel or git, not '$way'."
done

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

# Both come from one sdist. pip keeps the wheel that installing it builds, and finds that again by its name.
build_package() {
    if [[ ! -d dist ]]; then
        "${PYTHON:-python3}" -m venv builder
        builder/bin/pip install --quiet build
        builder/bin/python -m build --sdist --outdir dist "$checkout" >&2
    fi
    if [[ $1 == wheel ]]; then
        builder/bin/pip wheel --quiet --no-deps --wheel-dir dist "stoker @ file://$(echo "$PWD"/dist/*.tar.gz)"
    fi
}

for way; do
    case $way in
    sdist) build_package sdist; package=$(echo dist/*.tar.gz) ;;
    wheel) build_package wheel; package=$(echo dist/*.whl) ;;
    git) package=git+file://$checkout ;;
    esac
    "${PYTHON:-python3}" -m venv --clear env
    env/bin/pip install --quiet --no-compile "$torch" ${TORCH_INDEX:+--index-url "$TORCH_INDEX"}
    env/bin/pip install --quiet --no-compile "$torch" "$package"
    env/bin/pip check

    packages=$(echo env/lib/python*/site-packages)
    git -C "$checkout/src" ls-files -z stoker | while IFS= read -r -d '' file; do
        [[ -f $packages/$file ]] || fail "the $way lacks $file."
    done
    cmp "$checkout/LICENSE" "$packages"/stoker-*.dist-info/licenses/LICENSE
    for command in run serve launch plan bench simulate tune doctor; do  # with none of the extras
        env/bin/stoker "$command" --help >/dev/null
    done

    answer=$(env/bin/stoker run "$model" "What is the capital of France?" --temperature 0 --max-tokens 16 </dev/null)
    [[ $answer == *Paris* ]] || fail "from the $way, Granite answered: $answer"
    echo "The $way installs as $(env/bin/stoker --version), and Granite answers: $answer"

    env/bin/python -c 'from PIL import Image, ImageDraw
picture = Image.new("RGB", (512, 512), "white")
ImageDraw.Draw(picture).ellipse((100, 100, 400, 400), "green")
picture.save("picture.png")'
    answer=$(env/bin/stoker run "$vision_model" "What color is the circle?" --image picture.png --image-max-tokens 64 \
        --temperature 0 --max-tokens 16 </dev/null)
    [[ ${answer,,} == *green* ]] || fail "from the $way, SmolVLM said of a green circle: $answer"
    echo "SmolVLM says of a green circle: $answer"
done
