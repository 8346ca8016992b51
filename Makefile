PYTHON ?= python3
BIN := .venv/bin
GOLDEN_TARGETS := sm_80 sm_90a sm_100a sm_120a

.PHONY: demo test test-full test-models check-wheel dist lint golden generate docs bench

# With a model and a GPU, the demo times torch too.
demo: .venv/has-cuda $(if $(value MODEL),.venv/has-models $(if $(shell command -v nvidia-smi),.venv/has-torch))
	$(BIN)/python examples/demo.py --model "$$MODEL"

test: .venv/has-dev
	$(BIN)/pytest -n auto --maxprocesses 4

test-full: .venv/has-dev docs
	$(BIN)/pytest -n auto --maxprocesses 4 -m ""

test-models: .venv/has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 -m full -rsP tests/models/test_real_sizes.py

check-wheel: .venv/has-dev
	$(BIN)/pytest tests/test_install.py -m full -k wheel

dist: .venv/has-dev
	$(BIN)/python -m build

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

golden: .venv/has-cuda
	$(BIN)/ptxgen gen --all $(addprefix --target ,$(GOLDEN_TARGETS)) -o kernels

generate: .venv/has-cuda
	$(BIN)/python tools/generate.py

docs: .venv/has-docs
	$(BIN)/mkdocs build --strict

bench: .venv/has-dev
	$(BIN)/python tools/bench_gemm.py
	$(BIN)/python tools/bench_gemv.py
	$(BIN)/python tools/bench_convert.py
	$(BIN)/python tools/bench_casts.py
	$(BIN)/python tools/bench_roof.py
	$(BIN)/python tools/bench_llm.py
	$(BIN)/python tools/bench_builder.py
	$(BIN)/python tools/bench_sim.py
	$(BIN)/python tools/bench_launch.py
	$(BIN)/python tools/bench_host.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Installs the project with one of its extras.
.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
