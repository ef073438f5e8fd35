PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet
# Idle threads of one test process must not spin on the cores of another.
PYTEST = OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile
CYTHON = $(wildcard itcore/*.pyx itcore/*.pxd itcore/*/*.pyx itcore/*/*.pxd)
CORE = setup.py pyproject.toml $(CYTHON) itcore/simd/vec.h
WIDEST = $$($(BIN)/python -c "import itcore; print(itcore.INSTRUCTION_SET)")

.PHONY: demo test lint docs docs-images build bench fuzz test-checked test-portable test-clang test-asan test-install clean

demo: $(VENV)/has-cli
	$(BIN)/itnet demo

test: $(VENV)/has-test
	$(PYTEST)

lint: $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $(CYTHON) tests/*.pyx
	$(BIN)/mypy

docs: $(VENV)/has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs build/docs

docs-images: $(VENV)/has-test
	ITNET_UPDATE_IMAGES=1 $(BIN)/pytest -q tests/test_docs.py -k tutorial

bench: $(VENV)/has-bench
	$(BIN)/python -m bench $(ARGS)

fuzz: $(VENV)/has-test
	ITNET_FUZZ_CASES=5000 $(BIN)/pytest -q tests/test_fuzz.py

# Recompile only what changed.
build: $(VENV)/pyvenv.cfg
	$(PIP) setuptools Cython
	$(BIN)/python setup.py -q build_ext --inplace
	touch -c $(VENV)/built

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# Without isolation, so that the other builds reuse the generated C.
$(VENV)/built: $(CORE) | $(VENV)/pyvenv.cfg
	$(PIP) setuptools Cython
	$(PIP) --no-build-isolation --editable .
	touch $@

.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: $(VENV)/built
	$(PIP) "itnet[$*]"
	touch $@

# variant(build switches, test switches, pytest's arguments): build into a directory of its own, and test that.
variant = $(1) $(BIN)/python setup.py -q build --build-base build/$@ --build-lib build/$@/lib && \
	$(2) PYTHONSAFEPATH=1 PYTHONPATH=$(CURDIR)/build/$@/lib $(BIN)/pytest -q $(3)

test-checked: $(VENV)/has-test
	$(call variant,ITCORE_CHECKED=1 ITCORE_OPTIMIZATION=1 ITCORE_BUILD=$(or $(CHECKED_BUILD),$(WIDEST)),,-m "$(or $(MARKER),not processes)")

test-portable: $(VENV)/has-test
	$(call variant,ITCORE_OPENMP=0 ITCORE_ONE_LANE=1 ITCORE_OPTIMIZATION=1,,-m kernels)

test-clang: $(VENV)/has-test
	$(call variant,CC=clang LDSHARED="clang -shared",,)

SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"
ASAN = LD_PRELOAD="$$(cc -print-file-name=libasan.so) $$(cc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0
test-asan: $(VENV)/has-test
	$(call variant,CFLAGS=$(SANITIZE) LDFLAGS=$(SANITIZE) ITCORE_OPTIMIZATION=1 ITCORE_BUILD=$(WIDEST),$(ASAN),-s -m "not processes")

test-install: $(VENV)/has-test
	PYTHON=$(abspath $(BIN))/python bash tests/install.sh $(SOURCES)

clean:
	rm -rf build dist *.egg-info itcore/*.so itcore/_*/ $(VENV)
