PYTHON ?= python3
BIN := .venv/bin
# Compiling all of torch and Ray would take most of the installation, so modules compile on import.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick drawing lint docs results

demo: .venv/.installed
	@out=data/runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/meta-rl train cavia --out $$out && $(BIN)/meta-rl test $$out

# Many tests wait for processes of their own, so a third worker keeps two cores busy.
test: .venv/.dev
	$(BIN)/python -m pytest -n 3 --dist loadfile

quick: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow"

drawing: .venv/.dev
	$(BIN)/python -m pytest -m draws

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy meta_rl
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python -m zensical build --clean --strict
	@echo "Open site/index.html, or for its search run: $(BIN)/python -m zensical serve"

seeds = $(foreach method,$(2),data/results/$(1)/$(method)-*)

results: .venv/.dev
	$(BIN)/python benchmarks/results.py
	$(BIN)/python -m docs.tools.generate
	$(BIN)/meta-rl plot $(call seeds,motors,blind promp cavia rl2 varibad identify oracle) \
		--x steps,minutes --smooth 3 --title '' --out docs/images/methods.png
	$(BIN)/meta-rl plot $(call seeds,go1,blind identify oracle rl2) --vary body_mass \
		--column return --column fell --xlabel 'Payload (kg)' --title '' --out docs/images/payload.png

# Torch goes in first, at the version that the results were measured with. TORCH_ARGS can point
# pip at a CPU-only index.
.venv/.installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0 $(TORCH_ARGS)
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: .venv/.installed
	$(INSTALL) --editable ".[dev]"
	@touch $@
