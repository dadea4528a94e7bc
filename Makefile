PYTHON ?= python3
# Left empty, `make run` and `make demo` choose by the card.
MODEL ?=
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

.PHONY: base run demo test test-slow lint check format bench dev gpu-kit gpu-check test-servers test-vllm test-browser test-install test-no-toolkit

# The base is installed without bytecode, so the first start has to be able to save it.
run demo: export PYTHONDONTWRITEBYTECODE :=

run: base ## Open the dashboard, which installs the engine and loads a model that suits this machine
	@$(BIN)/gputop-llm $(if $(MODEL),"$(MODEL)",--default-model) --install $(ARGS)

demo: base ## Race three quantizations that suit this machine, installing the engine if need be
	@$(BIN)/gputop-llm demo $(if $(MODEL),"$(MODEL)") --install $(ARGS)

base:
	@$(PYTHON) scripts/install.py base

test: dev ## Run the quick tests; they need no GPU
	$(PYTEST) -m "not slow and not servers and not vllm and not browser" $(ARGS)

test-slow: dev ## Run the tests that take seconds each: real models, torch, whole installations
	$(PYTEST) -m "slow and not servers and not vllm" $(ARGS)

test-servers: dev .servers/llama.cpp .servers/ollama .servers/prometheus ## Test against the real servers
	$(BIN)/pytest -m servers $(ARGS)

test-vllm: dev .servers/vllm ## Test against vLLM's real scheduler, API and metrics; needs no GPU
	$(BIN)/pytest -m vllm $(ARGS)

test-browser: dev ## Open the exported pages in Chromium, which must be on PATH
	$(BIN)/pytest -m browser $(ARGS)

# vLLM and xgrammar come without their dependencies, most of which are CUDA libraries.
.servers/vllm:
	$(PYTHON) -m venv $@ && \
	$@/bin/pip install --quiet --only-binary :all: --no-compile -r tests/standins/vllm/requirements.txt && \
	$@/bin/pip install --no-deps vllm==0.35.0 xgrammar==0.2.9 || { rm -rf $@; exit 1; }

# One environment each: Ollama crashes if it finds llama.cpp's ggml library beside its own.
.servers/%:
	@test -n "$(CONDA)" || { echo "The servers come from conda-forge: install micromamba, mamba or conda."; exit 1; }
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/$@" --override-channels -c conda-forge \
		"$*$(if $(filter prometheus,$*),,=*=cpu*)" || { rm -rf $@; exit 1; }

test-install: ## Install the last commit with pip, pipx and uv, and run it
	$(PYTHON) scripts/check_install.py $(ARGS)

test-no-toolkit: ## Compile and load ExLlamaV2's extension with pip's nvcc alone; no GPU, 20 CPU-minutes
	$(PYTHON) scripts/check_toolkit_free.py .no-toolkit

lint: dev ## ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH="$$(echo build/__editable__*)" $(BIN)/mypy -p gputop_llm
	$(BIN)/mypy scripts
	$(BIN)/lint-imports

check: lint test test-slow

format: dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: dev ## Check the speed targets, as ratios to bare loops
	$(BIN)/python -m benchmarks.speed $(ARGS)

dev:
	@$(PYTHON) scripts/install.py dev

gpu-kit: ## Gather what a GPU host with no network lacks into gpu-kit/
	$(PYTHON) scripts/gpu_kit.py gather $(ARGS)

# With a kit, the host's own Python and torch run the check; without one, .venv does.
gpu-check: ## Prove the GPU path on a real card
ifeq ($(wildcard gpu-kit/*.whl),)
	@$(PYTHON) scripts/install.py run
	$(BIN)/python scripts/gpu_kit.py run $(ARGS)
else
	$(PYTHON) scripts/gpu_kit.py run $(ARGS)
endif
