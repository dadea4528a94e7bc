PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

.PHONY: run demo test lint check format bench dev gpu-kit gpu-check test-servers test-install

run: ## Set everything up and open the dashboard
	@$(PYTHON) scripts/install.py run
	@$(BIN)/gputop-llm "$(MODEL)" $(ARGS)

demo: ## Race F16, Q8_0 and Q4_0
	@$(PYTHON) scripts/install.py llama
	@$(BIN)/gputop-llm race "$(MODEL)" --quants F16,Q8_0,Q4_0 $(ARGS)

test: dev ## Run the tests; they need no GPU
	$(BIN)/pytest $(ARGS)

test-servers: dev .servers/llama.cpp .servers/ollama .servers/prometheus ## Test against the real servers
	$(BIN)/pytest -m servers $(ARGS)

# One environment each: Ollama crashes if it finds llama.cpp's ggml library beside its own.
.servers/%:
	@test -n "$(CONDA)" || { echo "The servers come from conda-forge: install micromamba, mamba or conda."; exit 1; }
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/$@" --override-channels -c conda-forge \
		"$*$(if $(filter prometheus,$*),,=*=cpu*)" || { rm -rf $@; exit 1; }

test-install: ## Install the last commit with pip, pipx and uv, and run it
	$(PYTHON) scripts/check_install.py $(ARGS)

lint: dev ## ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH="$$(echo build/__editable__*)" $(BIN)/mypy -p gputop_llm
	$(BIN)/mypy scripts
	$(BIN)/lint-imports

check: lint test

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
