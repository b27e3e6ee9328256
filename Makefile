# make run          generate text with a real model; needs only Python 3.11+, make and a C++ compiler
# make test         the checks that every change must pass
# make test-quick   a sample of those from every folder, offline
# make test-slow    what `make test` has no time for
# make lint         the static checks alone
# make format       rewrite the sources in the project's style
# make wheel        wheels that install with no compiler; platforms/platforms.mk lists those of other systems

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Or each process that a test starts would compile PyTorch's sources again.
unexport PYTHONDONTWRITEBYTECODE

PYTHON_FOLDERS := src tests benchmarks platforms
CPP_FILES := $(shell find csrc tests/core benchmarks -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := pyproject.toml CMakeLists.txt platforms/requirements.cmake $(filter csrc/%,$(CPP_FILES))
SIDE_BY_SIDE := --no-print-directory --jobs=2

.PHONY: run test test-quick test-slow lint format test-python test-install test-sanitized test-x86 test-neon test-vnni
# Two installations must never overlap, so only the groups that `test` names run side by side.
ifeq ($(MAKELEVEL),0)
.NOTPARALLEL:
endif

run: .venv/.base
	"$(BIN)/outrider" generate "Write a quicksort in Python."

# Installing and linting keep only one core busy, so they run beside the builds.
test: .venv/.tools
	@$(MAKE) $(SIDE_BY_SIDE) .venv/.dev test-x86 test-neon
	@$(MAKE) --no-print-directory .venv/.base
	@$(MAKE) $(SIDE_BY_SIDE) test-sanitized lint test-install
	@$(MAKE) --no-print-directory test-python

lint: .venv/.dev
	"$(BIN)/ruff" check $(PYTHON_FOLDERS)
	"$(BIN)/ruff" format --check $(PYTHON_FOLDERS)
	"$(BIN)/mypy"
	@"$(BIN)/clang-format" --dry-run -Werror $(CPP_FILES)

format: .venv/.dev
	"$(BIN)/ruff" check --fix-only $(PYTHON_FOLDERS)
	"$(BIN)/ruff" format $(PYTHON_FOLDERS)
	@"$(BIN)/clang-format" -i $(CPP_FILES)

PYTEST := OMP_NUM_THREADS=1 "$(BIN)/pytest" -q --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile

test-python: .venv/.dev .venv/.base
	$(PYTEST)

test-quick: .venv/.dev .venv/.base
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not hub and not heavy"

test-slow: .venv/.dev .venv/.base test-vnni
	$(PYTEST) -m slow

# The wheel alone, away from the checkout: without the development tools' pins, pip may choose other versions.
test-install: .venv/.base
	rm -rf build/install && "$(BIN)/python" -m venv --without-pip build/install
	"$(BIN)/pip" wheel -q --no-deps --no-build-isolation --config-settings build-dir=build/release -w build/install .
	"$(BIN)/pip" --python build/install/bin/python install -q --no-compile build/install/*.whl
	cd build/install && ! bin/python -c "import torch" 2>/dev/null && OUTRIDER_CACHE=packed bin/outrider generate \
		--model HuggingFaceTB/SmolLM2-135M-Instruct --max-tokens 16 "What is the capital of France?" | grep Paris

# Installation

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON.")'
	$(PYTHON) -m venv .venv || { rm -f $@; exit 1; }

# With the build tools in the environment, build/release survives and only what changed is compiled again.
# Dependencies that come as sources are then built here too, which the setuptools of a new environment cannot do.
.venv/.tools: pyproject.toml | .venv/pyvenv.cfg
	"$(BIN)/pip" install -q scikit-build-core nanobind cmake ninja "setuptools>=70.1"
	@touch $@

INSTALL = CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) "$(BIN)/pip" install -q --no-build-isolation \
	--config-settings build-dir=build/release -c constraints.txt -e

.venv/.base: .venv/.tools $(BUILD_INPUTS)
	@echo "Compiling the kernels, which takes about a minute the first time."
	$(INSTALL) .
	@touch $@

# Few of PyTorch's modules are ever imported, so compiling them all would be wasted.
.venv/.dev: .venv/.tools constraints.txt
	$(INSTALL) ".[dev]" --no-compile
	@# Its own requirements would downgrade transformers and add audio and vision libraries; the dev extra has enough.
	"$(BIN)/pip" install -q --no-compile --no-deps speculators==0.9.0 hs-connectors==0.9.0
	@# Not a constraint, with which a CUDA build of PyTorch would clash. The tests mend this release's interpreter.
	"$(BIN)/pip" install -q --no-compile --no-deps triton==3.6.0
	@touch $@ .venv/.base

# Other builds of the core

# $(call require,command,what): unless the command succeeds, skips the rest of the recipe, or fails under CI.
require = { $(1); } >/dev/null 2>&1 || { echo "Cannot run $@: it needs $(2)."; [ "$(CI)" != true ]; exit; }

# $(call build,folder,options). Unrolled kernels take minutes to optimise once they are instrumented or emulated.
build = cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-Og $(2) \
	>/dev/null && cmake --build build/$(1) -j $(JOBS) -- --quiet

KERNEL_TESTS := -DOUTRIDER_PYTHON=OFF -DOUTRIDER_TESTS=ON
MODULE := -DPython_EXECUTABLE="$(BIN)/python" -Dnanobind_DIR="$$(python -m nanobind --cmake_dir)"
REQUIRE_SIMDE = $(call require,$(CXX) -E -x c++ -include simde/x86/avx512.h /dev/null,SIMDe (libsimde-dev))

test-x86: .venv/.tools
	@$(REQUIRE_SIMDE); \
	$(call build,emulated,$(KERNEL_TESTS) -DOUTRIDER_EMULATE=ON) && \
	build/emulated/tests/core/test_kernels avx512 avx-vnni avx2 portable

# Whole models on the kernels that round differently from AVX2's, whatever the processor.
test-vnni: .venv/.dev .venv/.base
	@$(REQUIRE_SIMDE); \
	$(call build,emulated-module,-DOUTRIDER_EMULATE=ON $(MODULE)) && \
	OMP_NUM_THREADS=1 python tests/run_with_core.py build/emulated-module -q --ignore tests/backends -k "avx512 or avx-vnni"

ifneq ($(filter aarch64 arm64,$(shell uname -m)),)
ARM_CXX := $(CXX)
else
ARM_CXX := aarch64-linux-gnu-g++
ARM_RUN := qemu-aarch64 -cpu max
ARM_OPTIONS := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_EXE_LINKER_FLAGS=-static
endif

test-neon: .venv/.tools
	@$(call require,$(ARM_CXX) --version && $(if $(ARM_RUN),$(ARM_RUN) --version,true),$(ARM_CXX) and qemu-user); \
	$(call build,neon,$(KERNEL_TESTS) -DCMAKE_CXX_COMPILER=$(ARM_CXX) $(ARM_OPTIONS)) && \
	$(ARM_RUN) build/neon/tests/core/test_kernels $(if $(ARM_RUN),i8mm) neon portable

# Python is not linked to either library, and the sanitizer must find the C++ one at start-up to intercept exceptions.
ASAN = $(shell $(CXX) -print-file-name=libasan.so)
PRELOAD = $(ASAN) $(shell $(CXX) -print-file-name=libstdc++.so)
SANITIZED_TESTS := tests/backends --ignore tests/backends/test_device.py tests/engine/test_lossless.py \
	tests/drafters/test_recycle.py tests/cli/test_remember.py -k "backends or speculators or test_recycle or forged"

test-sanitized: .venv/.dev .venv/.base
	@$(call require,test -f "$(ASAN)",GCC's AddressSanitizer runtime); \
	$(call build,sanitized,-DOUTRIDER_SANITIZE=ON $(MODULE)) && \
	grep -q __asan_report_load build/sanitized/_core*.so && grep -q __ubsan_handle build/sanitized/_core*.so && \
	LD_PRELOAD="$(PRELOAD)" ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
		python tests/run_with_core.py build/sanitized -q $(SANITIZED_TESTS)

include platforms/platforms.mk
