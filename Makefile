PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# For `make serve ARGS="--action shadow"`, and likewise for the benchmarks.
ARGS ?=
# The labelled prompts that the shipped bundles and the detection figures rest on: see docs/benchmarks.md.
CORPUS ?= ../shared/corpus

.PHONY: serve test lint bench detection bundles constraints

serve: $(VENV)/.serve
	$(BIN)/inde serve $(ARGS)

test: lint
	INDE_TEST_CORPUS=$(CORPUS) $(BIN)/pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports --no-cache

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.throughput $(ARGS)

detection: $(VENV)/.dev
	$(BIN)/python -m benchmarks.detection --corpus $(CORPUS) $(ARGS)

bundles: $(VENV)/.serve
	for size in 135 360; do \
		$(BIN)/inde fit HuggingFaceTB/SmolLM2-$${size}M-Instruct --config artifacts/shipped.toml \
			--corpus $(CORPUS) --out artifacts/smollm2-$${size}m-instruct || exit 1; \
	done

# Records what is installed as the tested versions.
constraints: $(VENV)/.bench
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: EXTRAS :=
$(VENV)/.dev: EXTRAS := [dev]
$(VENV)/.bench: EXTRAS := [dev,bench]
$(VENV)/.serve $(VENV)/.dev $(VENV)/.bench: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable ".$(EXTRAS)"
	touch $@
