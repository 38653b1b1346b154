PYTHON ?= python3
VENV ?= .venv
# Installed only if the environment has no torch; one that is there is never replaced.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
READY := $(VENV)/.installed

# Modules are compiled as they are imported: pip would take minutes over thousands that never are.
PIP_INSTALL := $(BIN)/python -m pip install -q --no-compile
UV_INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python
# What fairseq was written for. A test compares jobs on these with the same jobs on today's.
OLD_HYDRA := hydra-core==1.0.7 omegaconf==2.0.6 antlr4-python3-runtime==4.8
# FAIRSEQ=checkout tests against that copy. It comes second, since it has `tests` and `examples` too.
PYTEST := $(if $(FAIRSEQ),PYTHONPATH="$(CURDIR):$(abspath $(FAIRSEQ))") $(BIN)/python -m pytest -n 2 --dist worksteal
unexport PYTHONDONTWRITEBYTECODE

.PHONY: venv demo test test-fast test-all lint bench gpu-check offline-bundle check-installs recipes sweep

venv: $(READY)

# The README's command, with the newest uv. torch comes through pip, which knows a site's own wheels.
$(READY): pyproject.toml setup.py _fairseq_ext_hook.py
	@echo "Setting up $(VENV). The first time, this compiles fairseq and takes a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --upgrade uv
	$(BIN)/python -m pip show -q torch 2>/dev/null || $(PIP_INSTALL) "$(TORCH)"
	$(UV_INSTALL) -e ".[dev]" \
		"torch==$$($(BIN)/python -c 'from importlib.metadata import version; print(version("torch"))')"
	$(UV_INSTALL) --no-deps fairseq "hydra-core<1.4" "omegaconf<2.4"
	$(UV_INSTALL) --no-deps --target $(VENV)/hydra-1.0 $(OLD_HYDRA)
	$(BIN)/python -c "import fairseq_cli.train, torch._dynamo" >/dev/null
	touch $@

demo: $(READY)
	$(BIN)/python -m examples.translation.demo $(if $(DATA),--data "$(DATA)") \
		$(if $(SRC),--src "$(SRC)") $(if $(TGT),--tgt "$(TGT)") $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

test-fast: $(READY)
	$(PYTEST) --fast $(ARGS)

test-all: $(READY)
	$(PYTEST) --all $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks --publish $(if $(DATA),--data "$(DATA)") $(ONLY)

# Installs nothing: any Python with torch, numpy and Triton will do.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# For a node with no network. PYTHON names its version: make offline-bundle PYTHON=python3.12
offline-bundle:
	$(PYTHON) -m benchmarks.gpu_check.bundle

recipes: $(READY)
	$(BIN)/python -m pytest --all tests/recipes

sweep: $(READY)
	$(BIN)/python -m tests.sweep
	$(PYTEST) --all tests/sweep

check-installs: $(READY)
	$(BIN)/python -m tests.installs $(ONLY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
