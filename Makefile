# Each target sets up what it needs, in .venv, at the versions of constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
TORCH := $(shell grep '^torch==' constraints.txt)
CPU_WHEELS := https://download.pytorch.org/whl/cpu

.PHONY: demo test test-long lint browser s3-server bench bench-peers bench-all published

demo: .venv/installed
	$(BIN)/circuitkit run ioi
	$(BIN)/circuitkit report --study ioi --html report.html > /dev/null

# The tests start many processes, so the bytecode is written even where Python is told not to keep it.
test: lint browser s3-server
	$(BIN)/python -m compileall -q circuitkit flows tasks data
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

# Many more interleavings of runs and upkeep than `make test` tries.
SEQUENCES ?= 100
test-long: s3-server
	CIRCUITKIT_SEQUENCES=$(SEQUENCES) $(BIN)/pytest --capture=no tests/nightly/test_interleavings.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p circuitkit -p benchmarks

browser: .venv/installed-dev
	@if command -v chromium || command -v chromium-browser || command -v google-chrome; then :; \
	elif [ "$$(id -u)" = 0 ] && grep -qs '^ID=debian' /etc/os-release; then \
		apt-get update -qq && apt-get install -y -qq chromium > /dev/null; \
	else $(BIN)/playwright install chromium; fi

# The S3 tests run SeaweedFS, from conda-forge. Without it they are skipped, except in CI.
s3-server: .venv/installed-dev
	@if [ ! -x .venv/seaweedfs/bin/weed ] && ! command -v weed; then \
		conda=$$(command -v micromamba || command -v mamba || command -v conda) \
		&& $$conda create --yes --quiet --prefix $(CURDIR)/.venv/seaweedfs --channel conda-forge seaweedfs > /dev/null \
		|| echo "SeaweedFS is not installed: that takes micromamba, mamba or conda."; fi

bench: .venv/installed
	$(BIN)/python -m benchmarks.speed

bench-peers: .venv/installed .venv-peers/installed
	$(BIN)/python -m benchmarks.speed --peer .venv-peers/bin/python

# Every figure of docs/benchmarks.md. Run it on a machine that does nothing else.
ALONE := general profiles sweeps maps units discovery precision notebook startup long_prompt growth scale workers large deep mixture planted_experts generation large_transcoders screening nightly
bench-all: bench-peers s3-server
	$(BIN)/python -m benchmarks.search --peer .venv-peers/bin/python
	for name in $(ALONE); do $(BIN)/python -m benchmarks.$$name || exit; done

# The figures of docs/published.md that come from a script, and the audit's calibration.
published: .venv/installed-dev .venv-peers/tracer
	$(BIN)/python -m benchmarks.attribution_graphs .venv-peers/graphs --peer .venv-peers/bin/python
	$(BIN)/python -m benchmarks.miller --peer .venv-peers/bin/python
	for name in audit shi acdc calibration methods masks recovery neurons features; do $(BIN)/python -m benchmarks.$$name || exit; done

# On Linux, torch's default build brings gigabytes of CUDA libraries. Without a GPU, take the CPU build:
# from pip's own sources if they have it, else from PyTorch's.
.PRECIOUS: %/torch
%/torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11+: set PYTHON.")'
	$(PYTHON) -m venv $*
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi > /dev/null 2>&1; then \
		$*/bin/python $(INSTALL) --no-deps '$(TORCH)+cpu' 2> /dev/null \
		|| $*/bin/python $(INSTALL) --no-deps '$(TORCH)+cpu' --index-url $(CPU_WHEELS) \
		|| echo "No CPU build of torch is on offer, so the default one is installed."; fi
	@touch $@

.venv/installed: .venv/torch pyproject.toml constraints.txt
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable .
	@touch $@

.venv/installed-dev: .venv/torch pyproject.toml constraints.txt
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/installed

.venv-peers/installed: .venv-peers/torch
	.venv-peers/bin/python $(INSTALL) '$(TORCH)' auto-circuit==1.0.1 'transformer_lens<3' 'transformers<5' 'pyarrow<21'
	@touch $@

# The package of this name on PyPI is not its authors'.
TRACER ?= git+https://github.com/decoderesearch/circuit-tracer@4bb8c0e
.venv-peers/tracer: .venv-peers/installed
	.venv-peers/bin/python $(INSTALL) '$(TORCH)' '$(TRACER)' 'pyarrow<21'
	@touch $@
