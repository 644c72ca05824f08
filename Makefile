# Every target first makes the virtual environment that it needs.

VENV ?= .venv
# cshogi, which the tests need, does not take NumPy 2 on Python 3.12, so 3.11 and 3.13 come first.
PYTHON ?= $(shell for name in python3.11 python3.13 python3; do \
	$$name -c 'import sys, venv; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$name && break; done)
BIN := $(abspath $(VENV))/bin
INSTALL := "$(BIN)/python" -m pip install --quiet --constraint requirements.txt
# With WHEEL=FILE, the environment gets that wheel and not this folder.
PACKAGE = $(if $(WHEEL),'$(WHEEL)$(1)',--editable '.$(1)')
CUDA ?= 12 13
STUB_VENV ?= .venv-stub
NODE_PYTHON ?= 3.12
NODE_PACKAGES ?= chardet cuda-pathfinder msgspec pyzmq zstandard tensorboardX tomli-w
# The longest comes first, so that it does not run alone at the end.
BOUNDS_ONLY_TESTS := tests/fuzz tests/kifumill_core/shogi
# The search's tests run in both passes, since they hold the signature of the code that users run.
KERNEL_TESTS := $(BOUNDS_ONLY_TESTS) tests/generator/search
JOBS ?= 2
# A process that has run out of tests takes some from another, so that all end together.
PYTEST := "$(BIN)/pytest" -q -n $(JOBS) --dist worksteal

export PATH := $(BIN):$(PATH)

.PHONY: help setup run quick test test-plain test-bounds lint stub-check gpu-wheels chaos soak fuzz \
	experiment many-workers test-slurm lock
.NOTPARALLEL:

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1	/p' Makefile | expand -t 14

setup: $(VENV)/.installed  ## Install kifumill and Chainer, and compile the kernels
	PIP_CONSTRAINT=requirements.txt "$(BIN)/kifumill" setup

run: setup  ## Play and learn on the CPU for three minutes, in runs/demo
	"$(BIN)/kifumill" run configs/cpu.toml --dir runs/demo --duration 3m

quick: $(VENV)/.tools setup  ## Run the tests that are not marked slow
	$(PYTEST) -m 'not slow' $(ARGS)

test: test-plain test-bounds  ## Run all the tests, the kernels' with bounds checks

test-plain: $(VENV)/.tools setup  ## Only the first pass of `make test`
	$(PYTEST) $(or $(ARGS),$(BOUNDS_ONLY_TESTS:%=--ignore=%))

test-bounds: $(VENV)/.tools setup  ## Only its second pass, with bounds checks
	NUMBA_BOUNDSCHECK=1 $(PYTEST) $(or $(ARGS),$(KERNEL_TESTS))

lint: $(VENV)/.tools  ## Check style, types and the direction of imports
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

stub-check: $(CUDA:%=$(STUB_VENV)-%/.installed)  ## Check the GPU paths on stubs of CUDA 12 and 13 (needs gcc, 16 GB)
	status=0; for cuda in $(CUDA); do \
		"$(STUB_VENV)-$$cuda/bin/python" scripts/checks/stub_cuda/check.py $(ARGS) || status=1; \
	done; exit $$status

gpu-wheels: | $(VENV)/pyvenv.cfg  ## Gather in wheels/ what scripts/gpu_check.sh needs on an offline node
	rm -rf wheels
	"$(BIN)/python" -m pip download --quiet --constraint requirements.txt --dest wheels --no-deps \
		--only-binary :all: --python-version $(NODE_PYTHON) $(NODE_PACKAGES) \
		--platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64
	$(INSTALL) --target wheels/build 'setuptools>=70.1,<81'
	PYTHONPATH="$(CURDIR)/wheels/build" "$(BIN)/python" -m pip wheel --quiet --constraint requirements.txt \
		--wheel-dir wheels --no-deps --no-build-isolation --use-pep517 chainer
	rm -r wheels/build

chaos: $(VENV)/.tools setup  ## Harm every kind of process and folder, and check that no game is lost
	"$(BIN)/python" -m scripts.checks.chaos $(ARGS)

soak: $(VENV)/.tools setup  ## Check that memory, open files and speed stay flat in a long run
	"$(BIN)/python" -m scripts.checks.soak $(ARGS)

fuzz: $(VENV)/.tools setup  ## Feed damaged records, shards and messages to every reader, with bounds checks
	NUMBA_BOUNDSCHECK=1 "$(BIN)/python" scripts/checks/fuzz.py $(ARGS)

experiment: $(VENV)/.tools setup  ## Train with Gumbel and with PUCT, and measure both (90 minutes)
	"$(BIN)/python" -m scripts.experiments.experiment $(ARGS)

many-workers: $(VENV)/.tools setup  ## Run 256 simulated workers against one collector
	"$(BIN)/python" scripts/checks/many_workers.py $(ARGS)

test-slurm: $(VENV)/.tools setup  ## Run the Slurm jobs on two nodes, and lose each (needs root and Slurm)
	scripts/slurm/test.sh

lock:  ## Pin the versions in requirements.txt again (needs uv)
	echo 'setuptools<81' | uv pip compile pyproject.toml --extra chainer --extra dev --build-constraint - \
		--python-version 3.11 --no-emit-package setuptools --no-annotate \
		--custom-compile-command 'make lock' --quiet --output-file requirements.txt $(ARGS)

$(VENV)/pyvenv.cfg:
	$(if $(PYTHON),,$(error kifumill needs Python 3.11 or later: make PYTHON=/path/to/python))
	"$(PYTHON)" -m venv "$(VENV)" || { rm -f "$@"; exit 1; }

$(VENV)/.installed: pyproject.toml requirements.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) $(call PACKAGE,)
	@touch "$@"

$(VENV)/.tools: $(VENV)/.installed
	$(INSTALL) $(call PACKAGE,[dev])
	@touch "$@"

# The stubs are built with CUDA's crt headers, which came with nvcc until CUDA 13.
STUB_HEADERS_12 := nvidia-cuda-nvcc-cu12==12.8.*
STUB_HEADERS_13 := nvidia-cuda-crt==13.0.*
$(STUB_VENV)-%/.installed: pyproject.toml requirements.txt kifumill/machine/install.py
	"$(PYTHON)" -m venv "$(@D)"
	"$(@D)/bin/python" -m pip install --quiet --constraint requirements.txt --editable . \
		'$(STUB_HEADERS_$*)'
	"$(@D)/bin/kifumill" setup --gpu --torch --cuda $*
	@touch "$@"
