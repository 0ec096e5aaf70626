# Every target sets up what it needs. PYTHON chooses the interpreter, and ARGS goes to the command.
PYTHON ?= python3
ARGS ?=
# Each job has its own servers. Tests spend much of their time waiting, so three suit two cores.
JOBS ?= 3
BIN := .venv/bin
INSTALL := sh .ci/install $(BIN)/python
# Installs compile no byte code, and the tests start many processes. So the first to import a module keeps it for all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help schemas demo client test test-fast test-slow test-oldest lint chaos bench

help:
	@echo "make demo         a conversation that survives kill -9, on real Kafka, Redis and Postgres"
	@echo "make test         the tests"
	@echo "make test-fast    the tests that need no server"
	@echo "make test-slow    the tests that take minutes, or build Jaeger"
	@echo "make test-oldest  the tests, on the oldest version of each dependency that is allowed"
	@echo "make lint         style, types and import rules"
	@echo "make chaos        runs under injected faults"
	@echo "make bench        the benchmarks"
	@echo "make client       dist/safepoint_client-*.whl: the SDK and the integrations, for agents' images"
	@echo "make schemas      write schemas/ and docs/reference/ from the code"

demo: .venv/.installed
	@$(BIN)/safepoint demo $(ARGS)

test: .venv/.installed-dev
	$(BIN)/python -m pytest -m "not slow" -n $(JOBS) --dist loadfile $(ARGS)

test-fast: .venv/.installed-dev
	$(BIN)/python -m pytest -m "not slow" --no-servers -n 2 --dist loadfile $(ARGS)

test-slow: .venv/.installed-dev
	$(BIN)/python -m pytest -m slow $(ARGS)

# Only uv can choose the oldest versions. The committed schemas are those of the versions in the dev extra.
test-oldest: UV := $(BIN)/python -m uv --quiet --system-certs
test-oldest: FRAMEWORKS := langchain livekit openai-agents pipecat pydantic-ai
test-oldest: | $(BIN)/pip
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(UV) venv --clear --python $(BIN)/python build/oldest
	$(UV) pip compile pyproject.toml $(FRAMEWORKS:%=--extra %) --resolution lowest-direct --no-deps >build/oldest/bounds.txt
	$(UV) pip install --python build/oldest --overrides build/oldest/bounds.txt --editable '.[dev]'
	build/oldest/bin/python -m pytest -m "not slow" -n $(JOBS) --dist loadfile \
		--deselect tests/schemas/test_documents.py::test_the_committed_files_are_what_the_models_give $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff check --preview --select PLC2701 services
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/.installed-dev
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

client: | $(BIN)/pip
	@$(INSTALL) hatchling >&2
	@rm -f dist/safepoint_client-*.whl
	@$(BIN)/python infra/build_client.py dist

schemas: .venv/.installed-dev
	$(BIN)/python -m schemas
	$(BIN)/python -m tests.compatibility

# pip is the last thing that venv makes, so a half-made environment is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "safepoint needs Python 3.11 or newer, and $(PYTHON) is: $$($(PYTHON) --version 2>&1)" >&2; \
		echo "Name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	@echo "Installing safepoint into .venv ..." >&2
	@$(INSTALL) --editable . >&2
	@touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/pip
	@echo "Installing safepoint[$*] into .venv ..." >&2
	@$(INSTALL) --editable '.[$*]' >&2
	@touch $@ .venv/.installed
