# make demo | test | test-full | lint | build. Each installs what it needs first.
VENV ?= .venv
DEPS ?= .deps
JOBS ?= $(shell nproc)
# More options for CMake, such as -DWOQ_BUILD_TESTS=OFF.
CMAKE_FLAGS ?=

PYTHON := $(abspath $(VENV))/bin/python
export PATH := $(abspath $(VENV))/bin:$(PATH)

# An environment that is given from outside gets no woqgemm: it runs the checkout's.
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))

# A file at a time on each core. The workers share the cores, so their threads must not spin.
PYTEST_OPTIONS = -q -n $(JOBS) --dist loadfile
test test-newest-torch test-every-torch test-oldest test-full: export OMP_WAIT_POLICY := passive

SOURCES = $(shell find csrc templates test benchmarks examples -name '*.h' -o -name '*.cpp')

# All that the goals need is asked for first, so that a user without root rights gets one list.
# $(call for_goals,PATTERNS,PACKAGES) is the packages, if one of the goals matches.
for_goals = $(if $(filter $1,$(MAKECMDGOALS)),$2)
SYSTEM_PACKAGES = g++ python3-venv
SYSTEM_PACKAGES += $(call for_goals,demo test% bench% hardware-report,python3-dev)  # torch.compile
SYSTEM_PACKAGES += $(call for_goals,test% lint hardware-report,\
  libgtest-dev libbenchmark-dev libxbyak-dev libdnnl-dev nlohmann-json3-dev pkgconf)
OPTIONAL_PACKAGES =

.DEFAULT_GOAL := build
.PHONY: system-packages venv configure build lint format demo clean
.PHONY: test-system-packages test-packages test-build
.PHONY: test test-newest-torch test-every-torch test-oldest test-full
.NOTPARALLEL:

system-packages:
	@scripts/system-packages.sh $(SYSTEM_PACKAGES) --optional $(OPTIONAL_PACKAGES)

$(PYTHON): | system-packages
	python3 -m venv $(VENV)

venv: $(PYTHON)
	@$(PYTHON) scripts/python-packages.py $(if $(filter file,$(origin VENV)),--link) models

configure: venv
	@cmake -S . -B build -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DPython_EXECUTABLE=$(PYTHON) -DWOQ_BUILD_TORCH=ON \
	  $(CMAKE_FLAGS)

# Leaves the operator library and libwoq_core.a in python/woqgemm/.
build: configure
	cmake --build build -j $(JOBS) --target woqgemm_ops
	@cmake --install build --prefix python --component python

test-system-packages: system-packages

test-packages: venv
	@$(PYTHON) scripts/python-packages.py test

test-build: test-packages build
	@cmake -S . -B build --log-level=WARNING -DWOQ_BUILD_TESTS=ON -DWOQ_BUILD_BENCHMARKS=ON
	cmake --build build -j $(JOBS)

test:: test-build
	ctest --test-dir build --output-on-failure -j $(JOBS)
	$(PYTHON) -m pytest $(PYTEST_OPTIONS)

# The tests that touch torch's API, on its newest release, from a wheel built against the oldest.
NEWEST_TORCH := 2.14.1
TORCH_API_TESTS = $(wildcard $(patsubst %,test/python/test_%.py,\
  ops models adopt bad_input public_api inductor*))
test-newest-torch: test-packages build
	scripts/test-on-torch.sh $(PYTHON) $(abspath $(DEPS))/torch-$(NEWEST_TORCH) $(NEWEST_TORCH) \
	  $(PYTEST_OPTIONS) $(TORCH_API_TESTS)

test-every-torch: test-packages build
	scripts/test-on-every-torch.sh $(PYTHON) $(abspath $(DEPS))/every-torch \
	  $(PYTEST_OPTIONS) $(TORCH_API_TESTS)

# The Python tests on a package that is built and run with every dependency at its lower bound.
OLDEST_PYTHON ?= python3
OLDEST = $(abspath $(DEPS))/oldest
test-oldest: export PYTHONPATH :=
test-oldest: export PATH := $(OLDEST)/bin:$(PATH)
test-oldest: system-packages
	test -d $(OLDEST) || $(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python scripts/python-packages.py --oldest test
	$(OLDEST)/bin/python -m pip install -q --no-deps --no-build-isolation --force-reinstall .
	$(OLDEST)/bin/python -m pytest $(PYTEST_OPTIONS)

test-full:: test test-every-torch test-oldest
	@$(PYTHON) scripts/python-packages.py test-tools
	$(PYTHON) -m pytest $(PYTEST_OPTIONS) --dist load -m slow

lint: test-build
	@$(PYTHON) scripts/python-packages.py lint
	ruff check .
	ruff format --check .
	@clang-format --dry-run --Werror $(SOURCES)
	mypy
	$(PYTHON) scripts/tidy.py build --jobs $(JOBS)

format: venv
	@$(PYTHON) scripts/python-packages.py lint
	ruff check --fix-only .
	ruff format .
	@clang-format -i $(SOURCES)

demo: build
	$(PYTHON) examples/demo.py

clean:
	rm -rf build build-wheel dist python/woqgemm/*.so python/woqgemm/*.a

-include benchmarks/*.mk test/*/*.mk
