# Every target sets up .venv first, and installs again only when the build's inputs have changed.
#   PYTHON=python3.12                                   the interpreter that a new .venv is made from
#   TORCH_INDEX=https://download.pytorch.org/whl/cpu    where torch's CPU, ROCm or XPU build comes from
#   WORKERS=0                                           how many processes run the tests; 0 runs them in pytest's own

PYTHON ?= python3
WORKERS ?= auto
MODEL = ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT = Explain in three sentences why the sky is blue.

BIN = .venv/bin
PIP = $(BIN)/python -m pip
# A file's tests stay on one worker and in order, because they share servers and models. tests/conftest.py sorts the files.
PARALLEL = --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder
TORCH = torch==2.13.0
# The Triton that this torch brings on a GPU, so that the tests compile with the one that users get.
TRITON = triton==3.7.1
# The folders of csrc are listed too, so that removing a file counts as a change.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc)
# Named after the index, so that another index replaces torch and a later call without one keeps it.
TORCH_STAMP := $(if $(TORCH_INDEX),.venv/stamp-torch-$(firstword $(shell echo '$(TORCH_INDEX)' | cksum)))

.PHONY: install run demo test test-slow test-exhaustive test-targets test-gpu test-sanitizers fuzz lint
.NOTPARALLEL:

install: .venv/stamp-run

run: .venv/stamp-run
	$(BIN)/stoker run "$(MODEL)" "$(PROMPT)" --temperature 0 --max-tokens 256 </dev/null

demo: .venv/stamp-run
	@PATH="$(CURDIR)/$(BIN):$$PATH" scripts/demo.sh "$(MODEL)"

test: .venv/stamp-dev
	$(BIN)/python -m pytest $(PARALLEL) -m "not slow"

test-slow: .venv/stamp-dev
	$(BIN)/python -m pytest $(PARALLEL) -m "slow and not exhaustive"

test-exhaustive: .venv/stamp-dev
	$(BIN)/python -m pytest $(PARALLEL) -m exhaustive

test-targets: .venv/stamp-dev
	$(BIN)/python -m pytest tests/kernels/test_compile.py

test-gpu: .venv/stamp-dev
	$(BIN)/python -m pytest -m gpu --fail-on-skip

test-sanitizers: .venv/stamp-dev
	scripts/sanitize.sh address
	scripts/sanitize.sh thread

fuzz: .venv/stamp-dev
	$(BIN)/python -m tests.fuzz

lint: .venv/stamp-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/stamp-created:
	@sh scripts/check-prerequisites.sh "$(PYTHON)" '$(TORCH_INDEX)'
	"$(PYTHON)" -m venv .venv
	@touch $@

.venv/stamp-torch-%: | .venv/stamp-created
	@rm -f .venv/stamp-torch-* .venv/stamp-run .venv/stamp-dev
	$(PIP) uninstall --quiet --yes torch
	$(PIP) install $(TORCH) --index-url '$(TORCH_INDEX)'
	@touch $@

.venv/stamp-run: $(BUILD_INPUTS) $(TORCH_STAMP) | .venv/stamp-created
	$(PIP) install $(TORCH) --editable .
	@touch $@

.venv/stamp-dev: $(BUILD_INPUTS) $(TORCH_STAMP) | .venv/stamp-created
	$(PIP) install $(TORCH) --editable '.[dev]'
	@# Each GPU build of torch brings its own Triton. Beside the CPU build, the tests interpret the kernels.
	$(BIN)/python -c "from torch.version import *; exit(not (cuda or hip or xpu))" || $(PIP) install $(TRITON)
	@touch .venv/stamp-run $@
