PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
LOWEST := build/lowest
LOWEST_TESTS ?= tests/test_every_library.py tests/batch/test_batch.py tests/cli/test_surroundings.py \
	tests/denoisers/test_cuda.py tests/reporting/test_report.py tests/stored/test_stored_files.py \
	tests/io/products/test_round_trips.py::test_to_geotiff tests/io/products/test_classic_netcdf.py \
	tests/io/products/test_hdf5_filter_plugins.py
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist worksteal --quiet

# The extras are installed uncompiled, since little of them is ever imported. Python must cache what is.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-lowest lint bench clean

# pip does not compile an editable install. Where Python may not cache bytecode, every run would do that anew.
$(VENV)/base: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	$(BIN)/python -m compileall -q hsiclean
	touch $@

$(VENV)/dev: $(VENV)/base constraints.txt
	$(INSTALL) ".[torch,dask,cloud,dev]" --no-compile
	touch $@

demo: $(VENV)/base
	mkdir -p demo
	$(BIN)/hsiclean simulate demo/clean.hdr --overwrite --quiet
	$(BIN)/hsiclean simulate demo/noisy.hdr --from demo/clean.hdr --noise case5 --overwrite --quiet
	$(BIN)/hsiclean denoise demo/noisy.hdr demo/denoised.tif --report demo/report.html --overwrite
	@echo "Before:" && $(BIN)/hsiclean compare demo/noisy.hdr demo/clean.hdr
	@echo "After:" && $(BIN)/hsiclean compare demo/denoised.tif demo/clean.hdr
	@echo "Open demo/report.html to see what was removed."

test: $(VENV)/dev
	$(BIN)/$(PYTEST)

# It fails without a GPU that PyTorch can use, where the tests would only be skipped.
test-gpu: $(VENV)/dev
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch finds no CUDA GPU. See docs/install.md.')"
	$(BIN)/pytest tests/denoisers/test_gpu.py -rs
	$(BIN)/python benchmarks/gpu.py

# Each base dependency at the oldest release that setup.cfg allows, and no extras.
$(LOWEST)/libraries: setup.cfg
	$(PYTHON) -m venv --clear $(LOWEST)
	sed -n '/^install_requires/,/^$$/s/>=/==/p' setup.cfg > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --no-compile --requirement $(LOWEST)/constraints.txt
	touch $@

$(LOWEST)/ready: $(LOWEST)/libraries
	$(LOWEST)/bin/pip install --quiet --no-compile --constraint $(LOWEST)/constraints.txt --editable . pytest pytest-xdist xarray
	touch $@

test-lowest: $(LOWEST)/ready
	$(LOWEST)/bin/$(PYTEST) $(LOWEST_TESTS)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(VENV)/dev
	$(BIN)/python benchmarks/speed.py

clean:
	rm -rf $(VENV) demo build dist
