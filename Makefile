PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
BENCHMARKS := command_line otlp_ingest storage inspector_files replay profiler_traces \
	gpu_table sacct_import history unshelved pages live_cluster

.PHONY: install demo test test-system test-bounds docs lint pin released-files bench clean

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# Always run: uv returns at once when nothing changed, and relinks when a file was added.
install: $(BIN)/uv
	@$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable . --editable sdk --group dev
	@$(BIN)/python -m compileall -q build/__editable__*/flopledger

demo: install
	@rm -rf build/demo
	@$(BIN)/python -m flopledger.simulator.example build/demo
	@$(BIN)/flopledger report build/demo --price 2.50 --tz UTC
	@$(BIN)/flopledger demo

test: install
	$(BIN)/pytest -n auto --maxprocesses 4

test-system: install
	$(BIN)/pytest -m system -n 3 --dist loadfile --no-loadscope-reorder

# New environments at both ends of the dependencies' bounds. uv fetches a Python that is missing.
test-bounds: $(BIN)/uv
	.ci/test-bounds lowest-direct 3.11 -n auto --maxprocesses 4
	.ci/test-bounds highest 3.14 -n auto --maxprocesses 4

docs: install
	$(BIN)/python docs/generate.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Add what is new in the public contract to its snapshots.
pin: install
	FLOPLEDGER_TEST_PIN=1 $(BIN)/pytest -q -m '' tests/contract/test_pinned.py

# Once for each new format of the store.
released-files: install
	PYTHONPATH=tests/helpers $(BIN)/python tests/contract/make_released_files.py

# For example: make bench BENCHMARKS=replay FLAGS="--scale 10"
bench: install
	@status=0; for name in $(BENCHMARKS); do \
		echo; $(BIN)/python benchmarks/$$name.py $(FLAGS) || status=1; \
	done; exit $$status

clean:
	rm -rf $(VENV) build *.egg-info
