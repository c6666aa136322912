# Keep to what macOS ships: make 3.81 and a POSIX shell.
.PHONY: demo test lint format benchmarks

BIN := .venv/bin
PYTHON_RUN := PATH="$(CURDIR)/$(BIN):$$PATH" PYTHONPATH="$(CURDIR)"
PYTEST := -m pytest -n auto --maxprocesses 8
NATIVE_SOURCES := find mps_ops tests \( -name '*.h' -o -name '*.cpp' -o -name '*.mm' -o -name '*.metal' \)

ifeq ($(shell uname -s),Darwin)
CLANG_FORMAT := $(BIN)/clang-format
else
CLANG_FORMAT := clang-format-19
endif

demo: .venv/run-installed
	$(PYTHON_RUN) python examples/decoder.py

benchmarks: .venv/run-installed
	$(PYTHON_RUN) python -m benchmarks

# A Mac runs the mps cases on its GPU, and x86-64 Linux in the simulator.
test: export FM_ATTN_WERROR := 1
test: lint
ifeq ($(shell uname -sm),Linux x86_64)
	$(PYTHON_RUN) python $(PYTEST) -m "not mps"
	$(PYTHON_RUN) tests/simulate $(PYTEST) -m mps
else
	$(PYTHON_RUN) python $(PYTEST)
endif

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(NATIVE_SOURCES) -exec $(CLANG_FORMAT) --dry-run --Werror {} +

format: .venv/test-installed
	$(BIN)/ruff format .
	$(NATIVE_SOURCES) -exec $(CLANG_FORMAT) -i {} +

.venv/run-installed: requirements/run.txt
	tools/system-packages
	test -x $(BIN)/pip || tools/create-venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r $<
	touch $@

.venv/test-installed: requirements/test.txt tools/system-packages .venv/run-installed
	tools/system-packages test
	$(BIN)/pip install --quiet --disable-pip-version-check -r $<
	touch $@
