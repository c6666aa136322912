# Keep to what macOS ships: make 3.81 and a POSIX shell.
.PHONY: demo test test-simulated test-native test-long test-newest-torch lint format benchmarks apple-link simulator

BIN := .venv/bin
NEWEST := build/newest-torch
in-environment = PATH="$(CURDIR)/$(1)/bin:$$PATH" PYTHONPATH="$(CURDIR)"
PYTHON_RUN := $(call in-environment,.venv)
# Stealing keeps the workers far apart in the suite, so that they seldom wait for the same kernel to compile.
PYTEST := -m pytest -n auto --maxprocesses 8 --dist worksteal
PIP_OPTIONS := --quiet --disable-pip-version-check
PIP_INSTALL := $(BIN)/pip install $(PIP_OPTIONS)
APPLE_PACKAGES := $(patsubst requirements/apple-link-%.txt,build/apple-link/packages/%/fetched,\
  $(wildcard requirements/apple-link-*.txt))
NATIVE_SOURCES := find mps_ops tests benchmarks \( -name '*.h' -o -name '*.cpp' -o -name '*.mm' -o -name '*.metal' \)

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
test test-long test-newest-torch: export OMP_WAIT_POLICY := PASSIVE

# Warnings are errors only on Linux: one from a compiler that we could not try must not stop a Mac's tests.
ifeq ($(shell uname -s),Linux)
test: export FM_ATTN_WERROR := 1
# Inductor would spend ten seconds on finding out which vector instructions the compiler knows.
test: export TORCHINDUCTOR_VEC_ISA_OK := 1
endif

# The two suites each take an environment and a marker. A Mac runs the mps cases on its GPU, and has no simulated suite.
native-suite = $(call in-environment,$(1)) python $(PYTEST) -m "$(if $(simulated-suite),not mps and )$(2)"
ifeq ($(shell uname -sm),Linux x86_64)
simulated-suite = $(call in-environment,$(1)) tests/simulate $(PYTEST) -m "mps and $(2)"

# Side by side, since each of these alone leaves cores idle.
test: .venv/run-installed
	$(MAKE) --no-print-directory --output-sync=target -j 3 .venv/test-installed $(APPLE_PACKAGES)
	$(MAKE) --no-print-directory --output-sync=target -j 3 lint test-simulated test-native

# One test reads a kernel from that wheel.
test-simulated: simulator build/apple-link/packages/torch-2.16/fetched
	$(call simulated-suite,.venv,not long)

test-native: apple-link
	$(call native-suite,.venv,not long)
else
test: lint
	$(call native-suite,.venv,not long)
endif

# What would make `make test` too slow on two cores.
test-long: .venv/test-installed
	$(call native-suite,.venv,long)
	$(call simulated-suite,.venv,long)
	$(if $(simulated-suite),FM_ATTN_SIMULATED_CHIP=M5 FM_ATTN_SIMULATED_MACOS=27 $(call simulated-suite,.venv,not long) tests/attention tests/cache tests/flex)
	$(PYTHON_RUN) python tests/draws.py --device cpu --draws 5000 --processes 2
	$(PYTHON_RUN) python tests/draws.py --device cpu --draws 2000 --processes 2 --gradients
	$(PYTHON_RUN) python tests/architectures.py
ifeq ($(shell uname -s),Linux)
	$(MAKE) --no-print-directory apple-link THOROUGH=1
	$(MAKE) --no-print-directory test-newest-torch

test-long: $(NEWEST)/installed
test-long: export FM_ATTN_OTHER_PYTHON ?= $(CURDIR)/$(NEWEST)/bin/python
endif

# The quick suites on the release of PyTorch that a Mac gets by default, with Inductor on the simulated device too.
test-newest-torch: export FM_ATTN_TEST_INDUCTOR := 1
test-newest-torch: $(NEWEST)/installed
	$(call native-suite,$(NEWEST),not long)
	$(call simulated-suite,$(NEWEST),not long)

$(NEWEST)/installed: requirements/newest-torch.txt requirements/suite.txt | .venv/test-installed
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/pip install $(PIP_OPTIONS) -r $<
	touch $@

# Builds the simulated device, and the extension with its Metal back end.
simulator: .venv/test-installed
	$(PYTHON_RUN) tests/simulate -c "import torch_fm_attn"

# Compiles and links for macOS. `make apple-link THOROUGH=1` tries every compiler with every PyTorch, and optimizes.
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

.venv/test-installed: requirements/test.txt requirements/suite.txt tools/system-packages .venv/run-installed
	tools/system-packages test
	$(PIP_INSTALL) -r $<
	touch $@
