PYTHON ?= python3
BIN := .venv/bin
IMPORT_LINTER = $(shell $(BIN)/python -c 'import sys; print("yes" * (sys.version_info >= (3, 11)))')

.PHONY: run check lint test test-quick test-kernel coverage tools screenshots benchmark fit-speed fuzz
.PHONY: gpu-check gpu-check-inputs gpu-check-build gpu-check-run gpu-check-rehearsal

run: .venv/installed  ## start the monitor; pass options as ARGS="--pid 123"
	@$(BIN)/spilltop $(ARGS)

check: lint test  ## everything that CI runs

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(if $(IMPORT_LINTER),$(BIN)/lint-imports,@echo "imports not checked: that takes Python 3.11")

test: .venv/installed-dev tools
	$(BIN)/pytest $(ARGS)

test-quick: .venv/installed-dev  ## the tests that need no server
	$(BIN)/pytest --ignore tests/live $(ARGS)

test-kernel: .venv/installed-dev tools  ## on Debian's own kernel, in QEMU; not part of check
	command -v qemu-system-x86_64 || apt-get install -y --no-install-recommends qemu-system-x86
	kernel=$$(tests/kernel/unpack.sh) && SPILLTOP_KERNEL=$$kernel $(BIN)/pytest tests/kernel $(ARGS)

coverage: .venv/installed-dev  ## of the tests that need no server; ARGS=tests gives all
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest $(or $(ARGS),--ignore tests/live)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

fuzz: .venv/installed-dev  ## ARGS is the number of seconds
	$(BIN)/python -m tests.fuzz $(ARGS)

benchmark: .venv/installed-dev tools  ## the table in docs/performance.md
	$(BIN)/python -m benchmarks.cost $(ARGS)

fit-speed: .venv/installed-dev  ## rewrites diagnosis/speed/fitted.py, and prints held-out errors
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.speed

gpu-check: gpu-check-inputs  ## spilltop against a real NVIDIA card: the next three steps in turn
	@$(MAKE) --no-print-directory gpu-check-run

gpu-check-inputs:  ## the only step that needs a network
	gpu_check/gather.sh

gpu-check-build:  ## compiles a CUDA llama-server, unless LLAMA_SERVER names one
	gpu_check/install.sh
	$(if $(LLAMA_SERVER),,gpu_check/build.sh)

gpu-check-run: gpu-check-build
	.gpu-check/venv/bin/python -m gpu_check $(ARGS)

gpu-check-rehearsal: .venv/installed-dev tools  ## on the software GPU, with simulated meters
	$(BIN)/python -m gpu_check --rehearse $(ARGS)

screenshots: .venv/installed-dev
	$(BIN)/python -m scripts.screenshots

tools:
	scripts/install-tools.sh

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
