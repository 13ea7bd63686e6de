PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := "$(BIN)/python" -m pip install --quiet --no-deps
RUN := PATH="$(BIN):$$PATH"
export MLFLOW_DISABLE_TELEMETRY := true
export DVC_NO_ANALYTICS := 1

.PHONY: repro test test-all test-on lint ui bench calibrate explain-cases memory-cases rank-cases script-cases tune-cases mutations limits gpu publish reference lock

repro: .venv/installed .git
	$(RUN) dvc repro

test: .venv/installed-dev
	$(RUN) pytest -q -n 2 -m "not slow" $(ARGS)

test-all: .venv/installed-dev
	$(RUN) pytest -q -n 2 $(ARGS)

# In an environment of its own, installed as a user would: no lock, and without TORCH= the newest.
test-on: OTHER = $(CURDIR)/.venvs/$(notdir $(PYTHON))-torch-$(or $(TORCH),newest)
test-on:
	$(PYTHON) -m venv "$(OTHER)"
	"$(OTHER)/bin/python" -m pip install --quiet --upgrade "torch$(TORCH:%===%)" ".[dev,cluster]" opacus hatchling
	"$(OTHER)/bin/python" -m pip install --quiet --no-deps backpack-for-pytorch einops unfoldNd
	"$(OTHER)/bin/python" -c "import sys, torch; print('Python', sys.version.split()[0], 'torch', torch.__version__)"
	PATH="$(OTHER)/bin:$$PATH" pytest -q -n 2 $(ARGS)

lint: .venv/installed-dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

ui: .venv/installed
	@test -f mlflow.db || { echo "Nothing is logged yet. Run 'make repro' or 'gradclock run' first."; exit 2; }
	$(RUN) MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false MLFLOW_MODEL_CATALOG_URI= \
		mlflow ui --workers 1 --backend-store-uri sqlite:///mlflow.db $(ARGS)

bench: .venv/installed-dev
	$(RUN) python benchmarks/speed.py $(ARGS)

calibrate: .venv/installed
	$(RUN) python benchmarks/calibrate.py $(ARGS)
	$(RUN) python benchmarks/calibrate_scripts.py $(ARGS)

explain-cases: .venv/installed
	$(RUN) python benchmarks/explain_cases.py $(ARGS)

memory-cases: .venv/installed-dev
	$(RUN) python benchmarks/memory_cases.py $(ARGS)

rank-cases: .venv/installed-dev
	$(RUN) python benchmarks/rank_cases.py $(ARGS)

script-cases: .venv/installed-dev
	$(RUN) python benchmarks/script_cases.py $(ARGS)

tune-cases: .venv/installed-dev
	$(RUN) python benchmarks/tune_cases.py $(ARGS)

mutations: .venv/installed
	$(RUN) python benchmarks/mutations.py $(ARGS)

limits: .venv/installed
	$(RUN) python benchmarks/limits.py

publish: .venv/installed
	$(RUN) python benchmarks/publish.py
	$(RUN) python docs/build_api.py

gpu:
	@nvidia-smi -L >/dev/null 2>&1 || { echo "make gpu needs an NVIDIA GPU, and nvidia-smi finds none."; exit 2; }
	$(MAKE) .venv/installed-dev
	$(RUN) python benchmarks/gpu.py $(ARGS)

reference: $(if $(ARCHIVE),.venv/installed,repro)
	$(RUN) python benchmarks/reference.py $(if $(ARCHIVE),"$(ARCHIVE)")

lock:
	$(PYTHON) requirements/lock.py

# torch is resolved, as its CUDA libraries depend on the platform. The rest is exactly the lock.
.venv/installed: requirements/base.txt pyproject.toml
	@test -x "$(BIN)/python" || $(PYTHON) -V | grep -Eq '^Python 3\.1[1-4]\.' || { \
		echo "The locked packages need Python 3.11 to 3.14, and $(PYTHON) is $$($(PYTHON) -V). Name another, as in PYTHON=python3.12."; exit 2; }
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet -c requirements/base.txt torch
	$(PIP) -r requirements/base.txt
	$(PIP) --no-build-isolation -e .
	touch $@

.venv/installed-dev: requirements/dev.txt .venv/installed
	$(PIP) -r requirements/dev.txt
	touch $@

# DVC needs a repository, which a downloaded archive lacks.
.git:
	git init -q
