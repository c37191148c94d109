PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet
# pip takes minutes to find releases of botocore that suit both s3fs and moto.
UV := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode
# The release that the figures in docs/ were measured with. Set TORCH=torch for the newest.
TORCH ?= torch==2.13.0
ALL := mlflow,wandb,tensorboard,rerun,lightning,keras,transformers,accelerate,ignite,stable-baselines3,lightgbm,pandas,plot,report,s3,parquet
# Trackio needs a newer huggingface-hub than the oldest Transformers allows, so test-oldest leaves it out.
NEWEST := $(ALL),trackio
PYTEST := $(BIN)/python -m pytest -q -n 3

.PHONY: demo test lint bench test-cluster test-oldest test-python test-tensorflow test-chaos test-slow test-install

demo: $(VENV)/.demo
	@mkdir -p demo
	cd demo && WANDB_MODE=offline $(BIN)/python ../integrations/lightning_digits.py
	@echo
	@echo "The results are in demo/. To open them:"
	@echo "  MLflow    cd demo && $(BIN)/mlflow ui     (then open the link printed above)"
	@echo "  W&B       $(BIN)/wandb login && $(BIN)/unilog sync demo/runs     (it ran offline)"
	@echo "  CSV       demo/runs/digits/*/csv/metrics.csv"
	@echo "  terminal  $(BIN)/unilog ls demo/runs"

test: $(VENV)/.test
	$(PYTEST)
	KERAS_BACKEND=jax $(BIN)/python -m pytest -q tests/frameworks/test_keras.py

test-chaos: $(VENV)/.test
	CHAOS_SEEDS=$(or $(SEEDS),200) $(BIN)/python -m pytest -q -n 4 --dist=load -m "" tests/scenarios/test_chaos.py

# The tests that take many seconds each.
test-slow: $(VENV)/.test
	$(UV) trl datasets
	$(PYTEST) -m slow

# The tutorial, in clean environments outside the checkout. FROM="wheel git" picks among clone, wheel and git.
test-install:
	$(PYTHON) tests/install.py $(FROM)

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(UV) -e ".[ray]"
	$(BIN)/python benchmarks/run.py $(PARTS)

# Several hosts and Ray, in network namespaces, and more than two ranks.
test-cluster: $(VENV)/.test
	$(UV) -e ".[ray]"
	$(BIN)/python -m pytest -q -rs -m cluster tests/scenarios tests/frameworks/test_ray.py

# The oldest release of everything that pyproject.toml allows.
test-oldest: $(VENV)/.base
	$(BIN)/uv venv --quiet --clear --python $(PYTHON) .venv-oldest
	echo "sqlalchemy<2.1" > .venv-oldest/limits.txt  # MLflow 2 needs that, and does not declare it
	$(BIN)/uv pip compile --quiet --python .venv-oldest --resolution lowest-direct --no-annotate \
		$$(echo torch,xgboost,gpu,import,$(ALL) | sed 's/^/--extra=/; s/,/ --extra=/g') \
		pyproject.toml -o .venv-oldest/oldest.txt -c .venv-oldest/limits.txt
	$(BIN)/uv pip install --quiet --python .venv-oldest --compile-bytecode -c .venv-oldest/oldest.txt \
		-e ".[torch,$(ALL)]" --group test
	.venv-oldest/bin/python -m pytest -q -n 2
	KERAS_BACKEND=jax .venv-oldest/bin/python -m pytest -q tests/frameworks/test_keras.py

# The tests on another Python, as in: make test-python PYTHON=python3.14
test-python:
	$(MAKE) VENV=.venv-$(notdir $(PYTHON)) test

test-tensorflow:
	$(MAKE) VENV=.venv-tensorflow .venv-tensorflow/.base
	.venv-tensorflow/bin/python -m pip install --quiet -e ".[keras]" tensorflow hypothesis psutil pytest-timeout pytest-xdist
	KERAS_BACKEND=tensorflow .venv-tensorflow/bin/python -m pytest -q tests/frameworks/test_keras.py

$(VENV)/.base:
	$(PYTHON) -m venv $(VENV)
	$(PIP) uv
	$(PIP) "$(TORCH)"
	touch $@

$(VENV)/.demo: pyproject.toml $(VENV)/.base
	$(UV) -e ".[mlflow,wandb,lightning,plot]" --group demo
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: pyproject.toml $(VENV)/.base
	$(UV) -e ".[$(NEWEST)]" --group $*
	touch $@
