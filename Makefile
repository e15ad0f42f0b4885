PYTHON ?= python$(shell cat .python-version)
LATEST_NNUNET := nnunetv2==2.9.2
LATEST_TORCH := torch==2.16.*
BIN := .venv/bin
EXTRAS_BIN := .venv-extras/bin

.PHONY: demo test test-latest test-extras lint

demo: .venv/installed
	$(BIN)/mambaformer demo

test: test-latest test-extras

test-latest: .venv/installed-dev
	$(BIN)/python .ci/check_versions.py "$(LATEST_NNUNET)" "$(LATEST_TORCH)"
	$(BIN)/pytest

# Importing deepbet and MONAI here keeps their tests from being skipped in both environments.
test-extras: .venv-extras/installed
	$(EXTRAS_BIN)/python .ci/check_versions.py "nnunetv2>=2.8.1,<2.10" "torch==2.15.*" deepbet monai submitit
	$(EXTRAS_BIN)/python -c "import deepbet, monai.networks.nets"
	$(EXTRAS_BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python $(EXTRAS_BIN)/python: %/bin/python:
	$(PYTHON) -m venv $*

.venv/installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

# doctor first checks the nnU-Net that a plain install resolves to. --no-deps then installs the latest nnU-Net even
# where the index lacks the batchgeneratorsv2 that it requires, and MONAI beside a torch on which it fails to import.
.venv/installed-dev: pyproject.toml setup.py Makefile | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]" "$(LATEST_TORCH)"
	$(BIN)/mambaformer doctor
	$(BIN)/python -m pip install --no-deps "$(LATEST_NNUNET)" monai
	touch $@ .venv/installed

.venv-extras/installed: pyproject.toml setup.py | $(EXTRAS_BIN)/python
	$(EXTRAS_BIN)/python -m pip install -e ".[dev,baselines,scanner]"
	touch $@
