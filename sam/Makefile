# Written by `eventsource-fn generate`. Change the app or pyproject.toml, not this file.
# `sam build` runs this in the folder of the template.
PROGRAM ?= $(if $(wildcard ./.venv/bin/eventsource-fn),.venv/bin/eventsource-fn,eventsource-fn)

build-OrdersFunction:
	$(PROGRAM) build examples/orders.py:app --python-version 3.14 --arch x86_64 --output "$(ARTIFACTS_DIR)"
