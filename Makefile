PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin

.PHONY: run test lint check format bench dev

run: ## Set everything up and open the dashboard
	@$(PYTHON) scripts/install.py run
	@$(BIN)/gputop-llm "$(MODEL)" $(ARGS)

test: dev ## Run the tests; they need no GPU
	$(BIN)/pytest $(ARGS)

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
