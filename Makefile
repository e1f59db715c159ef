PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
PINS := --constraint tests/requirements/constraints.txt
# The tests of buckets need an S3 server, and skip without one.
SERVERS := $(if $(shell command -v micromamba),.envs/seaweedfs/bin/weed)
# The benchmark of buckets compares with rclone.
RCLONE := $(if $(shell command -v micromamba),.envs/rclone/bin/rclone)
# conda's Python lacks some calls of the system. Its test skips without it.
CONDA := $(if $(shell command -v micromamba),.envs/conda/.ready)
# The guide's test serves a model with llama.cpp, and skips that step without it.
LLAMA_CPP := $(if $(shell command -v micromamba),.envs/llama.cpp/.ready)
DEMO_MODEL := hf://HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test quick lint bench support clean

demo: .venv/.product
	$(BIN)/weightferry convert $(DEMO_MODEL) out/megatron --to megatron --overwrite
	$(BIN)/weightferry convert out/megatron out/hf --to hf --overwrite

test: lint .envs/nemo/.ready $(SERVERS) $(CONDA) $(LLAMA_CPP)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

quick: .venv/.judges
	$(BIN)/pytest --quick --quiet --numprocesses 2

lint: .venv/.judges
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# An installed package has its bytecode.
bench: .venv/.judges .envs/nemo/.ready .envs/trainers/.ready $(SERVERS) $(RCLONE)
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks $(ARGS)
ifndef ARGS
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.layers
	$(BIN)/python -m benchmarks.buckets
	$(BIN)/python -m benchmarks.proof
	$(BIN)/python -m benchmarks.sharing
	$(BIN)/python -m benchmarks.training_state
	PYTHONPATH=.envs/trainers $(BIN)/python -m benchmarks.trainers
endif

support: .venv/.judges
	cd tests && ../$(BIN)/python -m support.table

clean:
	rm -rf .venv .envs .bench out

.venv/.product: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) $(PINS) --editable .
	touch $@

# The Megatron wheels declare Python 3.12, and run on 3.11 with tests/judges/on_cpu.py.
.venv/.judges: .venv/.product $(addprefix tests/requirements/,main.txt megatron.txt constraints.txt)
	$(BIN)/python $(PIP_INSTALL) $(PINS) --editable '.[all]' --requirement tests/requirements/main.txt
	$(BIN)/python $(PIP_INSTALL) --upgrade --no-deps --ignore-requires-python --only-binary :all: \
		--python-version 3.12 --requirement tests/requirements/megatron.txt \
		--target "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')"
	touch $@

.envs/nemo/.ready: tests/requirements/nemo.txt
	test -d .envs/nemo || $(PYTHON) -m venv .envs/nemo
	.envs/nemo/bin/python $(PIP_INSTALL) $(PINS) torch
	.envs/nemo/bin/python $(PIP_INSTALL) --no-deps --requirement $<
	touch $@

.envs/trainers/.ready: tests/requirements/trainers.txt .venv/.judges
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(BIN)/python $(PIP_INSTALL) --upgrade --no-deps \
		--no-build-isolation --ignore-requires-python --target .envs/trainers --requirement $<
	touch $@

.envs/conda/.ready: pyproject.toml
	rm -rf .envs/conda
	micromamba create --quiet --yes --prefix $(CURDIR)/.envs/conda --channel conda-forge python pip
	.envs/conda/bin/python $(PIP_INSTALL) --editable .
	touch $@

.envs/seaweedfs/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.envs/seaweedfs --channel conda-forge seaweedfs=4

.envs/rclone/bin/rclone:
	micromamba create --quiet --yes --prefix $(CURDIR)/.envs/rclone --channel conda-forge rclone=1

# Later builds leave out convert_hf_to_gguf.py. That script looks for gguf in gguf-py, beside itself.
.envs/llama.cpp/.ready: | .venv/.judges
	rm -rf .envs/llama.cpp
	micromamba create --quiet --yes --prefix $(CURDIR)/.envs/llama.cpp --channel conda-forge 'llama.cpp=8646=cpu*'
	$(BIN)/python $(PIP_INSTALL) --no-deps --target .envs/llama.cpp/bin/gguf-py gguf==0.19.0
	touch $@
