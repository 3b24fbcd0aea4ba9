PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
BENCH ?= .venv-bench
SERVERS ?= .venv-servers
# Many tests start a Python process, and each would otherwise compile all that it imports.
PYTEST = PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q
# eventsource-py, which some tests talk to, needs Python 3.13 or later.
INTEROP_PYTHON ?= $(shell for python in python3.14 python3.13 $(PYTHON); do \
	$$python -c 'import sys; assert sys.version_info >= (3, 13); print(sys.executable)' \
	2>/dev/null && break; done)

.PHONY: demo test test-slow soak lint bench interop tools

demo: $(VENV)/.demo
	$(BIN)/eventsource-fn run-local examples/orders.py --events examples/orders.jsonl

test: $(VENV)/.test interop
	$(PYTEST) -n 4 -m 'not slow' $(ARGS)

# The tests that take real time, and then the brokers' tests on other servers.
test-slow: $(VENV)/.test interop $(SERVERS)/.ready tools
	$(PYTEST) -n 8 -m slow
	EVENTSOURCE_FN_TEST_RABBITMQ_4=$(abspath $(SERVERS)) EVENTSOURCE_FN_TEST_VALKEY=$(abspath $(SERVERS)) \
		$(PYTEST) -n 4 tests/brokers tests/test_stored_formats.py tests/test_dedupe.py \
		-k '(redis or rabbitmq) and not emulated and not silent_connection'

soak: $(VENV)/.test
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m tests.soak $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(BENCH)/.ready
	$(BENCH)/bin/python -m benchmarks $(ARGS)

interop:
	@if [ -n "$(INTEROP_PYTHON)" ]; then $(MAKE) -s .venv-interop/.ready; fi

# Vendors' programs, each in a folder of its own.
tools: .venv-terraform/.ready .venv-sam/.ready .venv-node/.ready .venv-azure/.ready

$(VENV)/.demo: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.test: $(VENV)/.demo
	$(BIN)/pip install -q 'pip>=25.1'
	$(BIN)/pip install -q --no-compile -e '.[all]' --group test --group lint
	@touch $@

.venv-interop/.ready: pyproject.toml
	$(INTEROP_PYTHON) -m venv .venv-interop
	.venv-interop/bin/pip install -q 'pip>=25.1'
	.venv-interop/bin/pip install -q --group interop
	@touch $@

$(BENCH)/.ready: pyproject.toml
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/pip install -q 'pip>=25.1'
	$(BENCH)/bin/pip install -q -e '.[redis,rabbitmq,kafka]' --group bench
	@touch $@

$(SERVERS)/.ready:
	micromamba create -q -y -p $(abspath $(SERVERS)) -c conda-forge 'rabbitmq-server=4.2' 'valkey-server>=9'
	@touch $@

.venv-terraform/.ready:
	micromamba create -q -y -p $(abspath .venv-terraform) -c conda-forge 'terraform>=1.11' \
		'terraform-provider-aws=6' 'terraform-provider-google=7'
	@touch $@

.venv-sam/.ready:
	$(PYTHON) -m venv .venv-sam
	.venv-sam/bin/pip install -q --no-compile aws-sam-cli
	@touch $@

.venv-node/.ready:
	mkdir -p .venv-node
	npm install --prefix .venv-node --silent --ignore-scripts --no-audit --no-fund \
		azurite@3 @asyncapi/parser@3 mermaid@11 jsdom@26
	@touch $@

# Microsoft's Python worker also needs 3.13 or later.
.venv-azure/.ready: pyproject.toml
	$(INTEROP_PYTHON) -m venv .venv-azure
	.venv-azure/bin/pip install -q --no-compile -e '.[azure]' azure-functions-runtime
	@touch $@
