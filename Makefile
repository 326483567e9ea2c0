# Shortcuts over the CMake presets. Each installs the packages that it lacks.
.PHONY: build demo wheel deb test test-wheel test-versions test-asan test-tsan compose-test soak fuzz gpu-kit bench lint format clean
.NOTPARALLEL:

JOBS ?= $(shell nproc)
# Tests spend much of their time waiting.
TEST_JOBS ?= $(shell expr 2 '*' $(JOBS))
# Each has torch and its own children in memory, so there are few.
PYTEST_JOBS ?= 3
SOURCES = $(shell find base bench client daemon examples proto tests -name '*.cpp' -o -name '*.h' -o -name '*.proto')
VENV = $(CURDIR)/build/venv/bin
WITH_PYTHON = -DTENSORBUS_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(VENV)/python"
# Without cached bytecode, each process that a test starts would compile torch anew.
DEV_ENV = PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX="$(CURDIR)/build/pycache" \
  PYTHONPATH="$(CURDIR)/build/dev/python:$(CURDIR)/tests/python" PATH="$(CURDIR)/build/dev/bin:$$PATH"
DEV_PYTHON = $(DEV_ENV) "$(VENV)/python"
SEED ?= 1
FUZZ_SECONDS ?= 600

# $(call compile,PRESET,CONFIGURE_OPTIONS,BUILD_OPTIONS)
compile = cmake --preset $(1) --log-level=WARNING $(2) >/dev/null && cmake --build --preset $(1) --parallel $(JOBS) $(3)

build:
	@deploy/install-packages build
	@$(call compile,release)

demo: build
	@build/release/examples/demo

wheel:
	@deploy/install-packages build python
	@deploy/make-venv wheel
	@JOBS=$(JOBS) deploy/make-wheel "$(VENV)/python" dist

deb: build
	@deploy/install-packages package
	@cpack --config build/release/CPackConfig.cmake -B build/release/deb
	@mkdir -p dist && cp build/release/deb/*.deb dist

test:
	@deploy/install-packages build test python
	@deploy/make-venv test
	@$(call compile,dev,$(WITH_PYTHON))
	@ctest --preset dev --parallel $(TEST_JOBS)
	@$(DEV_PYTHON) -m pytest --numprocesses $(PYTEST_JOBS) --dist worksteal
	@tests/cuda/stand_in/run build/dev/stand_in env $(DEV_PYTHON) -m pytest tests/python/cuda

test-wheel: wheel
	@tests/wheel/run "$(VENV)/python" "$$(ls -t dist/*.whl | head -n 1)"

test-versions:
	@deploy/install-packages build test python
	@deploy/make-venv test
	@$(call compile,dev,$(WITH_PYTHON))
	@JOBS=$(JOBS) PYTEST_JOBS=$(PYTEST_JOBS) tests/versions/run

# The sanitizers of GCC 12 and 13 fail to start under the address randomization of newer kernels.
test-asan test-tsan: test-%:
	@deploy/install-packages build test python
	@deploy/make-venv cuda
	@$(call compile,$*)
	@setarch -R ctest --preset $* --parallel $(TEST_JOBS)

compose-test:
	@tests/compose/run

soak:
	@deploy/install-packages build test python
	@deploy/make-venv test
	@$(call compile,dev,$(WITH_PYTHON),--target soak _native)
	@$(DEV_ENV) build/dev/bin/soak 10000 1000 $(SEED) "$(VENV)/python" tests/soak/client.py

# What a target finds is written to build/fuzz, and its corpus is kept there for the next run.
fuzz:
	@deploy/install-packages build fuzz
	@$(call compile,fuzz)
	@cd build/fuzz && bin/fuzz_seeds corpus && ls corpus | xargs -P $(JOBS) -I @ sh -c \
	  'setarch -R bin/fuzz_@ -max_total_time=$(FUZZ_SECONDS) -timeout=10 -artifact_prefix=@- corpus/@ 2>@.log; \
	   status=$$?; echo "@: $$(tail -n 1 @.log)"; exit $$status'

# uv looks for Python 3.12 in $PATH, to which pyenv's are added, and else downloads one.
gpu-kit:
	@deploy/install-packages build test python
	@deploy/make-venv cuda wheel
	@$(call compile,dev,,--target cuda_tests stand_in_runtime)
	@rm -rf build/kit/repaired
	@PATH="$$(printf %s: ~/.pyenv/versions/3.12*/bin)$$PATH" "$(VENV)/uv" venv --quiet --allow-existing --python 3.12 build/kit/venv
	@"$(VENV)/uv" pip install --quiet --python build/kit/venv --group wheel
	@JOBS=$(JOBS) deploy/make-wheel build/kit/venv/bin/python build/kit/repaired
	@PATH="$(VENV):$$PATH" tests/cuda/kit/assemble build/kit/repaired/*.whl dist/gpu-kit

bench:
	@deploy/install-packages build test python
	@deploy/make-venv bench
	@$(call compile,dev,$(WITH_PYTHON),--target tensorbus_bench _native)
	@build/dev/bench/tensorbus_bench
	@$(DEV_PYTHON) bench/python/small_messages.py
	@$(DEV_PYTHON) bench/python/calls.py
	@$(DEV_PYTHON) bench/python/arrays.py
	@$(DEV_PYTHON) bench/python/main.py --sizes build/sizes.json
	@$(DEV_PYTHON) bench/python/plot.py build/sizes.json build/sizes.png
	@$(DEV_PYTHON) bench/python/one_copy.py

lint:
	@deploy/install-packages build test python lint
	@deploy/make-venv lint
	@clang-format-16 --dry-run --Werror $(SOURCES)
	@! grep -nF '{:?}' $(filter-out base/text.cpp tests/%,$(SOURCES)) || { echo 'Use base::quote().'; exit 1; }
	@"$(VENV)/ruff" format --check --quiet
	@"$(VENV)/ruff" check
	@"$(VENV)/mypy"
	@"$(VENV)/python" tests/lint/check_layers.py
	@$(call compile,lint,$(WITH_PYTHON))
	@$(call compile,alone,$(WITH_PYTHON))
	@tests/lint/tidy $(JOBS)

format:
	@deploy/install-packages python lint
	@deploy/make-venv lint
	@clang-format-16 -i $(SOURCES)
	@"$(VENV)/ruff" check --quiet --select I --fix
	@"$(VENV)/ruff" format --quiet

clean:
	rm -rf build dist
