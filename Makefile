# Shortcuts over the CMake presets. Each installs the packages that it lacks.
.PHONY: build demo test test-asan test-tsan bench lint format clean
.NOTPARALLEL:

JOBS ?= $(shell nproc)
SOURCES = $(shell find bench client daemon examples proto tests -name '*.cpp' -o -name '*.h' -o -name '*.proto')

# $(call compile,PRESET,TARGETS)
compile = cmake --preset $(1) --log-level=WARNING >/dev/null && cmake --build --preset $(1) --parallel $(JOBS) $(2)

build:
	@deploy/install-packages build
	@$(call compile,release)

demo: build
	@build/release/examples/demo

test:
	@deploy/install-packages build test
	@$(call compile,dev)
	@ctest --preset dev --parallel $(JOBS)

# The sanitizers of GCC 12 and 13 fail to start under the address randomization of newer kernels.
test-asan test-tsan: test-%:
	@deploy/install-packages build test
	@$(call compile,$*)
	@setarch -R ctest --preset $* --parallel $(JOBS)

bench:
	@deploy/install-packages build test
	@$(call compile,dev,--target tensorbus_bench)
	@build/dev/bench/tensorbus_bench

lint:
	@deploy/install-packages build test lint
	@clang-format-16 --dry-run --Werror $(SOURCES)
	@$(call compile,lint,-- -k 0)

format:
	@deploy/install-packages lint
	@clang-format-16 -i $(SOURCES)

clean:
	rm -rf build
