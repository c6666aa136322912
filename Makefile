# Keep to what macOS ships: make 3.81 and a POSIX shell.
.PHONY: demo test test-long lint format benchmarks apple-link

BIN := .venv/bin
PYTHON_RUN := PATH="$(CURDIR)/$(BIN):$$PATH" PYTHONPATH="$(CURDIR)"
PYTEST := -m pytest -n auto --maxprocesses 8
PIP_INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
APPLE_PACKAGES := $(patsubst requirements/apple-link-%.txt,build/apple-link/packages/%/fetched,\
  $(wildcard requirements/apple-link-*.txt))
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

# Idle threads would otherwise spin on the cores that the other test processes need.
test test-long: export OMP_WAIT_POLICY := PASSIVE

# A Mac runs the mps cases on its GPU, and x86-64 Linux in the simulator.
# Warnings are errors only on Linux: one from a compiler that we could not try must not stop a Mac's tests.
ifeq ($(shell uname -s),Linux)
test: export FM_ATTN_WERROR := 1
endif
ifeq ($(shell uname -sm),Linux x86_64)
test: lint apple-link
	$(PYTHON_RUN) python $(PYTEST) -m "not mps and not long"
	$(PYTHON_RUN) tests/simulate $(PYTEST) -m "mps and not long"
else
test: lint
	$(PYTHON_RUN) python $(PYTEST) -m "not long"
endif

# What would take `make test` past 15 minutes on two cores.
test-long: .venv/test-installed
	$(PYTHON_RUN) python $(PYTEST) -m long
	$(PYTHON_RUN) python tests/draws.py --device cpu --draws 5000 --processes 2
	$(PYTHON_RUN) python tests/draws.py --device cpu --draws 2000 --processes 2 --gradients
	$(PYTHON_RUN) python tests/architectures.py

# Compiles and links for macOS. `make apple-link THOROUGH=1` tries every compiler with every PyTorch, and optimises.
ifeq ($(shell uname -s),Linux)
apple-link: .venv/test-installed $(APPLE_PACKAGES)
	cd tests && $(PYTHON_RUN) python -m apple_link $(if $(THOROUGH),--thorough)
else
apple-link:
	@echo "make apple-link stands in for a Mac, and runs on Linux. On a Mac, make test builds the real thing." >&2
	@exit 1
endif

# These are only unpacked, each into its own folder. All but the compilers are wheels for macOS.
$(APPLE_PACKAGES): build/apple-link/packages/%/fetched: requirements/apple-link-%.txt | .venv/run-installed
	rm -rf $(@D)
	$(PIP_INSTALL) --no-deps --no-compile --only-binary=:all: --target $(@D) -r $< \
	  $(if $(filter clang-%,$*),,--platform macosx_14_0_arm64 --python-version 3.12)
	touch $@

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
	$(PIP_INSTALL) -r $<
	touch $@

.venv/test-installed: requirements/test.txt tools/system-packages .venv/run-installed
	tools/system-packages test
	$(PIP_INSTALL) -r $<
	touch $@
