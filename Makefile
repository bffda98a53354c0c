PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_BIN := .venv-demo/bin
PEERS_BIN := .venv-peers/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
SOURCES := $(shell find actors host protocol -type f -not -name '*.pyc' | sort)

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-quick eval test lint test-browser test-installed test-lowest test-real test-ray test-postgres test-sandbox test-sweeps bench install

# Where the engine has no wheel, the demo says so and uses its stand-in.
demo: .venv-demo/ready
	@test -n "$$RETINUE_MODEL" || { echo "Installing the model's engine (about 30 MB)."; \
		$(DEMO_BIN)/python -m pip install -q --only-binary mistralrs -e '.[local]' || true; }
	@$(DEMO_BIN)/python examples/demo.py --real

demo-quick: .venv-demo/ready
	@RETINUE_MODEL= $(DEMO_BIN)/python examples/demo.py

MODEL ?= $(or $(RETINUE_MODEL),local:HuggingFaceTB/SmolLM3-3B)
eval: install
	$(BIN)/python evals/run.py $(MODEL) $(ARGS)

test: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-browser: install tests/browser/node_modules
	$(BIN)/python -m pytest -m browser tests/browser

tests/browser/node_modules: tests/browser/package.json
	npm install --prefix tests/browser --no-package-lock --no-audit --no-fund --ignore-scripts
	@touch $@

# The same tests, with every dependency at the lowest version that we declare.
test-lowest: install
	$(BIN)/python tests/project/lowest.py > $(VENV)/lowest.txt
	$(MAKE) test VENV=.venv-lowest PINS='-c $(VENV)/lowest.txt'

# The tutorial, from a wheel and from a git URL, on each of these Pythons.
PYTHONS ?= $(PYTHON)
test-installed: install
	PYTHON=$(abspath $(BIN)/python) bash tests/project/installed.sh $(PYTHONS)

test-real: install
	PYTHON=$(abspath $(BIN)/python) bash tests/real/run.sh

test-ray: install
	PYTHON=$(abspath $(BIN)/python) bash tests/ray_cluster/run.sh

test-sandbox: install
	PYTHON=$(abspath $(BIN)/python) bash tests/workspace/sandbox.sh

test-sweeps: install
	$(PYTEST) -m 'sweep and not postgres'

test-postgres: install
	$(BIN)/python -m pytest -m postgres

bench: install .venv-peers/ready
	$(BIN)/python benchmarks/run.py --peer-python $(PEERS_BIN)/python $(ARGS)

# mypy and import-linter need a strict editable install. That is a tree of links, one for each
# file, so it is made again whenever the list of files changes.
install: $(VENV)/ready
	@echo $(SOURCES) | cmp -s - $(VENV)/sources && test -d build || { \
		$(BIN)/python -m pip install -q --no-deps -e . --config-settings editable_mode=strict && \
		echo $(SOURCES) > $(VENV)/sources; }

$(VENV)/ready: pyproject.toml setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q $(PINS) -e '.[dev]' --config-settings editable_mode=strict
	@echo $(SOURCES) > $(VENV)/sources
	@touch $@

.venv-demo/ready: pyproject.toml setup.cfg
	$(PYTHON) -m venv .venv-demo
	$(DEMO_BIN)/python -m pip install -q -e .
	@touch $@

.venv-peers/ready: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS_BIN)/python -m pip install -q -r $<
	@touch $@
