# Every target does its own set-up in .venv. docs/install.md describes them.
PYTHON ?= python3
VENV ?= .venv
IMAGE_ARCHS ?= sm_90 sm_80 gfx942 gfx950
ASAN_TESTS ?= tests/cpp tests/cpu
HOPPER_TESTS ?= tests/emulator/hopper tests/hopper tests/fp8 tests/generation tests/attention

# With the AMD toolchain, the tests get the images that the emulated GPUs run.
TEST_ARCHS := native,gfx942,gfx950
AMD_TOOLS := clang++-22 ld.lld-22 llvm-objdump-22
MISSING_AMD_TOOLS := $(strip $(foreach tool,$(AMD_TOOLS),$(if $(shell command -v $(tool)),,$(tool))))
TEST_PROFILE := NVTE_GPU_ARCHS="$(or $(NVTE_GPU_ARCHS),$(TEST_ARCHS))" \
	AOTRITON_PATH= NVTE_CK_INSTANCES="$(or $(NVTE_CK_INSTANCES),test)"

# Packages are installed without byte code. Unless it is kept, every process compiles PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
IN_VENV := PATH="$(abspath $(BIN)):$$PATH"
PIP_INSTALL := $(IN_VENV) $(BIN)/python -m pip install --no-deps
PYTEST := $(IN_VENV) OMP_WAIT_POLICY=passive $(BIN)/python -P -m pytest \
	--numprocesses auto --maxprocesses 8 --dist loadgroup

NATIVE_SOURCES := CMakeLists.txt setup.py pyproject.toml $(wildcard build_tools/*.*) \
	$(sort $(shell find aotriton ck_backend common -type f -not -path '*/__pycache__/*'))
CXX_SOURCES = $(shell find aotriton ck_backend common examples tests \
	-name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.hip' -o -name '*.cu' -o -name '*.cuh')
BUILD_OPTIONS := USE_FUSED_ATTN_AOTRITON USE_FUSED_ATTN_CK NVTE_FUSED_ATTN_AOTRITON \
	NVTE_FUSED_ATTN_CK NVTE_GPU_ARCHS NVTE_AOTRITON_NATURAL_EXP NVTE_SANITIZE CMAKE_ARGS \
	AOTRITON_PATH NVTE_CK_COMPILER NVTE_AITER_PATH NVTE_CK_INSTANCES \
	NVTE_ROCM_ARCH PYTORCH_ROCM_ARCH
BUILD_INPUTS = $(VENV) $(PROFILE) $(foreach name,$(BUILD_OPTIONS),$(name)=$($(name))) \
	$(NATIVE_SOURCES)
LIBRARY := transformer_engine_rocm/lib/libtransformer_engine_rocm.so

.PHONY: demo install test lint format asan images hopper clean FORCE
.NOTPARALLEL:

demo: install $(VENV)/extra-examples
	PYTHONPATH=. $(BIN)/python examples/train_lm.py $(ARGS)

install: $(VENV)/installed

test: PROFILE := $(if $(MISSING_AMD_TOOLS),,$(TEST_PROFILE))
test: install $(VENV)/extra-test $(VENV)/extra-clients
	PYTHONPATH="$(CURDIR)" $(PYTEST) $(ARGS)

lint: $(VENV)/extra-lint $(VENV)/extra-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/extra-lint
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_SOURCES)

# Python is not built with the sanitizers, so their runtime is preloaded, and its leaks are ignored.
# libstdc++ follows it so that exceptions can be intercepted.
asan: $(VENV)/extra-test
	rm -rf build/asan
	NVTE_SANITIZE=address NVTE_GPU_ARCHS=none \
	$(PIP_INSTALL) --no-build-isolation --target build/asan .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONPATH="$(CURDIR)/build/asan:$(CURDIR)" \
	$(PYTEST) --capture=sys -m 'not gpu and not emulated' $(ASAN_TESTS) $(ARGS)

images: $(VENV)/extra-test
	for arch in $(IMAGE_ARCHS); do \
		$(BIN)/python -m aotriton.compile --arch $$arch --output build/images $(ARGS) || exit; \
	done

# It installs as `test` does, so that after that only the sm_90 images are left to build.
hopper: PROFILE := NVTE_GPU_ARCHS=sm_90
hopper: ISOLATION := --no-build-isolation
hopper: $(VENV)/extra-test install
	$(BIN)/python -m build_tools.check_spills build/cmake-*/ck_backend/hopper/*.cubin
	PYTHONPATH="$(CURDIR)" $(IN_VENV) tests/emulator/run sm_90 env $(PYTEST) \
		-m emulated_hopper --require-emulator $(HOPPER_TESTS) $(ARGS)

clean:
	rm -rf build dist *.egg-info $(VENV)/installed
	rm -rf $(addprefix transformer_engine_rocm/,lib include _native*.so)

$(VENV)/created:
	$(PYTHON) build_tools/environment.py $(VENV)
	@touch $@

$(VENV)/extra-%: $(VENV)/created pyproject.toml
	$(BIN)/python build_tools/environment.py $(VENV) --extra $*
	@touch $@

# Changes only when an option does, or when a source file comes or goes.
build/inputs: $(VENV)/created FORCE
	@mkdir -p build
	@echo '$(BUILD_INPUTS)' | cmp -s - $@ || echo '$(BUILD_INPUTS)' > $@

$(VENV)/installed: build/inputs $(NATIVE_SOURCES) $(if $(wildcard $(LIBRARY)),,FORCE)
	$(PROFILE) $(PIP_INSTALL) $(ISOLATION) --verbose --editable .
	@touch $@
