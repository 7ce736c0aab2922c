PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo lab quick test lint soak simulate bench dist dist-test image-test node-test manifests pins

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python -m tests.lab.demo

lab: $(READY)
	$(BIN)/python -m tests.lab.demo --stay

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that need no control plane, but for a few long ones.
quick: lint
	$(BIN)/python -m compileall -q ipamgc tests
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m 'not lab and not long' $(ARGS)

# The tests mostly wait, so there are more workers than cores. Each has its own control plane.
test: lint
	$(BIN)/python -m compileall -q ipamgc tests
	$(BIN)/python -m tests.lab.tools
	$(BIN)/pytest --numprocesses 6 --dist worksteal $(ARGS)

soak: $(READY)
	$(BIN)/python -m tests.lab.soak $(ARGS)

simulate: $(READY)
	$(BIN)/python -m tests.simulation $(ARGS)

bench: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt matplotlib
	$(BIN)/python -m compileall -q ipamgc
	$(BIN)/python -m tests.bench $(ARGS)

dist: $(READY)
	$(BIN)/python -m tests.chart.dist $(ARGS)

# Uses what `make dist` built.
dist-test: $(READY)
	$(BIN)/pytest tests/chart/dist_check.py

image-test: $(READY)
	$(BIN)/pytest tests/chart/image_check.py

# Needs root and CALICO_BIN.
node-test: $(READY)
	$(BIN)/python -m tests.node $(ARGS)

# Renders the chart's CRD and deploy/ from the models and the chart.
manifests: $(READY)
	$(BIN)/python -m tests.chart.manifests

# Pins the newest versions of everything.
pins:
	rm -rf build/pins
	$(PYTHON) -m venv build/pins
	build/pins/bin/pip install --quiet '.[dev]' hatchling
	build/pins/bin/pip freeze --exclude ipamgc > constraints.txt
