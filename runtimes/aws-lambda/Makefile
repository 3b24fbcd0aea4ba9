# `sam build` runs this from the project's root. It fetches Lambda's own wheels, so it needs
# neither Docker nor the runtime's Python version on this machine.
PYTHON ?= python3
LAMBDA_WHEELS ?= --python-version 3.14 --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64

build-OrdersFunction:
	$(PYTHON) -m pip install -q --no-compile --only-binary=:all: $(LAMBDA_WHEELS) --target "$(ARTIFACTS_DIR)" '.[aws]'
	mkdir -p "$(ARTIFACTS_DIR)/examples"
	cp examples/orders.py "$(ARTIFACTS_DIR)/examples/"
	cp runtimes/aws-lambda/handler.py "$(ARTIFACTS_DIR)/"
# Lambda cannot cache bytecode, and its zip files lose the timestamps that bytecode is checked by.
	if python3.14 -c '' 2>/dev/null; then \
		python3.14 -m compileall -q --invalidation-mode checked-hash "$(ARTIFACTS_DIR)"; fi
