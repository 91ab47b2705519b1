PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda
export PATH := $(abspath $(VENV))/bin:$(PATH)
INSTALLED := $(VENV)/.installed

.PHONY: run test test-all book docs install export check gpu-check

run: $(INSTALLED)  ## Train AT + SD on the built-in digits; the plots are in out.ipynb.
	papermill nbs/10_train_sd.ipynb out.ipynb --no-progress-bar

# Both test runners start a process a core, so each process gets one thread.
test test-all: export OMP_NUM_THREADS = 1
test: SELECTED = not slow
test test-all: check  ## Every check; `test` leaves out the tests marked slow.
	nbdev_test
	pytest -n auto --maxprocesses 8 --dist worksteal -m "$(SELECTED)"

book: $(INSTALLED)  ## Run the chapters, or CHAPTERS="02 33", and store their outputs.
	python tools/book.py $(CHAPTERS)

docs: $(INSTALLED)  ## The book, the manual and the reference as a site, in _site/. Needs Quarto.
	python tools/reference.py
	python tools/build_site.py

check: $(INSTALLED)  ## The export matches the notebooks; lint; types.
	python .ci/export_in_sync.py
	ruff check
	ruff format --check
	mypy

export: $(INSTALLED)  ## Format and clean the notebooks, then write robustnb/ from them.
	ruff format
	find robustnb -name '*.py' ! -name __init__.py -delete
	nbdev_clean
	nbdev_export

gpu-check: $(INSTALLED)  ## All that needs a real GPU, and a report. DEVICE=cpu only tries the script.
	python tools/gpu_check.py $(DEVICE)

install: $(INSTALLED)

$(INSTALLED): settings.ini setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@
