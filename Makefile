PYTHON ?= python3
BIN := .venv/bin

.PHONY: help setup lammps run test test-all test-slow kernels lint docs benchmark gpu cuda chaos

help: ## list these tasks
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 12

setup: .venv/.installed ## create .venv with the tested versions

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

lammps: .lammps/bin/lmp ## install conda-forge's LAMMPS into .lammps, with micromamba

.lammps/bin/lmp: | .venv/.installed
	micromamba create --yes --quiet --prefix ./.lammps --channel conda-forge "lammps=2025.07.22=cpu*openmpi*" mpi4py \
		"python=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')"

run: setup ## train Equiformer on the generated sample
	$(BIN)/python main.py -c configs/oc20/equiformer.py --mode training

test: setup ## run the tests, except the slow ones
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-slow: setup lammps ## run only the tests that `make test` leaves out
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

test-all: setup lammps ## run the tests, also the slow ones
	$(BIN)/python -m pytest -n 2 --dist worksteal

kernels: setup ## compare every compiled network with the eager one; slow
	$(BIN)/python -m pytest -n 2 --all-kernels -k "test_compiled_losses or test_compiled_pieces" tests/networks tests/simulation

lint: setup ## check style, types, the direction of imports, and that docs/api.md is current
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python docs/generate_api.py | diff docs/api.md - || { echo 'docs/api.md is stale. Run make docs.'; exit 1; }

docs: setup ## write docs/api.md from the docstrings
	$(BIN)/python docs/generate_api.py > docs/api.md

benchmark: setup lammps ## measure speed and memory; the last five need NNET_TEST_DATA
	$(BIN)/python benchmarks/loop.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/large_dataset.py
	$(BIN)/python benchmarks/prediction.py
	$(BIN)/python benchmarks/streaming.py
	$(BIN)/python benchmarks/relaxation.py
	$(BIN)/python benchmarks/dynamics.py
	$(BIN)/python benchmarks/lammps_ranks.py
	$(BIN)/python benchmarks/reading.py
	$(BIN)/python benchmarks/equiformer_step.py
	$(BIN)/python benchmarks/potential_step.py
	$(BIN)/python benchmarks/loader.py
	$(BIN)/python benchmarks/proteins.py
	$(BIN)/python benchmarks/scenes.py

gpu: setup ## run the GPU tests and time the GPU; PARTS="tests eager" chooses parts of under eight minutes
	$(BIN)/python benchmarks/gpu.py $(PARTS)

cuda: gpu ## another name for gpu

chaos: setup ## kill runs at random, and compare them with uninterrupted ones
	$(BIN)/python benchmarks/chaos.py
