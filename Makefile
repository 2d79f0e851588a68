PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-system lint bench clean

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# Always run: uv returns at once when nothing changed, and relinks when a file was added.
install: $(BIN)/uv
	@$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable . --editable sdk --group dev

demo: install
	@rm -rf build/demo
	@$(BIN)/python -m flopledger.simulator.example build/demo
	@$(BIN)/flopledger report build/demo --price 2.50 --tz UTC
	@$(BIN)/flopledger demo

test: install
	$(BIN)/pytest -n auto --maxprocesses 4

test-system: install
	$(BIN)/pytest -m system -n 3 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: install
	$(BIN)/python benchmarks/command_line.py

clean:
	rm -rf $(VENV) build *.egg-info
