# Every target sets up what it needs in a venv of its own making. `make help` lists them.
PYTHON ?= python3
# Ray and TensorFlow have no builds for the latest Python, so what needs them gets the one in .python-version.
.venv-ray/.has-pip .venv-bench/.has-pip: override PYTHON = python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# Passed on to the target's command: make test ARGS="-k momentum"
ARGS ?=
IMAGE ?= optstep
# Each worker process has its own servers, and runs whole files. For one process: make test ARGS="-n 0"
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile
# Tests that reach every dependency of the product, and need none of their own but pytest's.
CORE_TESTS := tests/client/contract tests/client/transport/test_processes.py tests/server/rules/test_reference.py tests/stress/test_crashes.py
# Tests start hundreds of Python processes, and each would otherwise compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo serve test test-all test-core test-lowest test-ray soak bench lint format proto check-proto image clean

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.has-demo ## Train a classifier through an embedded server
	$(BIN)/python examples/digits.py $(ARGS)

serve: $(VENV)/.has-optstep ## Serve on 127.0.0.1:50051
	$(BIN)/optstep serve $(ARGS)

test: $(VENV)/.has-test ## Run the quick tier: tests/client and tests/server, less those marked slow
	$(PYTEST) -m "not slow" --ignore=tests/system --ignore=tests/stress $(ARGS)

test-all: $(VENV)/.has-test ## Run the other tiers; tests that need a missing tool, such as Docker, skip and say why
	$(PYTEST) -m slow --no-loadscope-reorder $(ARGS)

test-core: $(VENV)/.has-pytest ## Run a quick subset; for another Python, set PYTHON and VENV
	$(BIN)/pytest $(CORE_TESTS) $(ARGS)

test-lowest: .venv-lowest/.has-lowest ## Run that subset on the lowest version of each dependency
	.venv-lowest/bin/pytest $(CORE_TESTS) $(ARGS)

test-ray: .venv-ray/.has-ray ## Test on a Ray cluster of two nodes, in a network namespace (Linux, with iproute2)
	.venv-ray/bin/python -m tests.system.ray $(ARGS)

soak: $(VENV)/.has-pytest ## Kill a server again and again and check every step; then hold a connection idle
	$(BIN)/python -m tests.stress.soak $(ARGS)
	$(BIN)/pytest tests/stress/soak_idle.py

bench: .venv-bench/.has-bench .venv-flower/.has-flower ## Time optstep beside its peers (Linux, with iproute2)
	.venv-bench/bin/python -m benchmarks --flower-python .venv-flower/bin/python $(ARGS)

lint: .venv-ray/.has-lint ## Check style, types and the package order
	.venv-ray/bin/ruff check .
	.venv-ray/bin/ruff format --check .
	.venv-ray/bin/mypy
	.venv-ray/bin/lint-imports --no-cache

format: .venv-ray/.has-lint ## Format the code, and fix what ruff can
	.venv-ray/bin/ruff check --fix-only .
	.venv-ray/bin/ruff format .

# $(call generate,DIRECTORY) writes the stubs under DIRECTORY/optstep/v1.
PROTOC := PATH="$(CURDIR)/.venv-proto/bin:$$PATH" .venv-proto/bin/python -m grpc_tools.protoc -I proto
generate = $(PROTOC) --python_out=$1 --mypy_out=quiet:$1 proto/optstep/v1/*.proto && \
	$(PROTOC) --grpc_python_out=$1 --mypy_grpc_out=quiet:$1 proto/optstep/v1/optimizer.proto

proto: .venv-proto/.has-proto ## Generate the Python stubs from proto/
	rm -f client/optstep/v1/*_pb2*
	$(call generate,client)

check-proto: .venv-proto/.has-proto ## Fail if the stubs are stale, or on `buf lint` (needs buf)
	rm -rf build/stubs && mkdir -p build/stubs
	$(call generate,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/optstep/v1 client/optstep/v1 || { echo "Run: make proto"; exit 1; }
	buf lint proto

image: ## Build the container image; BASE_IMAGE=... chooses another base
	docker build --tag $(IMAGE) $(if $(BASE_IMAGE),--build-arg BASE_IMAGE=$(BASE_IMAGE)) $(ARGS) .

clean: ## Remove the venvs and everything that was built
	rm -rf .venv .venv-* build dist examples/node/node_modules

# A file named .has-GROUP marks a venv that holds that dependency group of pyproject.toml.
INSTALL = $(@D)/bin/python -m pip install --quiet
GROUP = --group $(@F:.has-%=%)
.PRECIOUS: %/.has-pip

%/.has-pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("optstep needs Python 3.14 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(@D)
	$(INSTALL) "pip>=25.1"
	@touch $@

$(VENV)/.has-optstep: pyproject.toml $(VENV)/.has-pip
	$(INSTALL) --editable .
	@touch $@

$(addprefix $(VENV)/.has-,demo pytest test): $(VENV)/.has-optstep
	$(INSTALL) $(GROUP)
	@touch $@

# Ray and the other peers are large and pin what they use, so they stay out of the main venv.
.venv-bench/.has-bench: .venv-bench/.has-pip
.venv-ray/.has-ray .venv-ray/.has-lint: .venv-ray/.has-pip
.venv-bench/.has-bench .venv-ray/.has-ray .venv-ray/.has-lint: pyproject.toml
	$(INSTALL) --editable . $(GROUP)
	@touch $@

# protoc and Flower each limit the version of protobuf, which must not decide what optstep is tested and timed with.
.venv-proto/.has-proto: .venv-proto/.has-pip
.venv-flower/.has-flower: .venv-flower/.has-pip
.venv-proto/.has-proto .venv-flower/.has-flower: pyproject.toml
	$(INSTALL) $(GROUP)
	@touch $@

.venv-lowest/.has-lowest: pyproject.toml .venv-lowest/.has-pip
	sed -n '/^dependencies = /,/^]/s/.*"\(.*\)>=\(.*\)".*/\1==\2/p' pyproject.toml | tee $(@D)/pins.txt
	$(INSTALL) --editable . --requirement $(@D)/pins.txt --group pytest
	@touch $@
