PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Development pins torch, so that timings and private names are the same for everyone.
TORCH := torch==2.13.0

# These tests check no timing, so they share the cores. The others run one at a time.
UNTIMED := $(addprefix tests/,analyse cli diagnose present released scaling storage test_docs.py test_examples.py \
	test_packaging.py $(addprefix integrations/,tensorboard clearml/test_sink.py test_compile.py test_process.py \
	test_users_objects.py))

.PHONY: demo test stress lint docs accuracy forecast-accuracy bench horovod versions cases screenshot clean

demo: $(READY)
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -n 2 $(UNTIMED)
	$(BIN)/pytest $(addprefix --ignore=,$(UNTIMED))

stress: $(READY)
	STRESS_TIMES=50 $(BIN)/pytest -n 2 tests/integrations/test_process.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python -c "from scaleguard.diagnose.catalogue import reference; print(reference(), end='')" > docs/rules.md

accuracy: $(READY)
	$(BIN)/python -m tests.benchmarks.accuracy $(ARGS)

forecast-accuracy: $(READY)
	$(BIN)/python -m tests.benchmarks.forecast_accuracy $(ARGS)

bench: $(READY) .venv-traceml
	$(BIN)/python -m tests.benchmarks.overhead $(ARGS)

screenshot: $(READY)
	$(BIN)/python -m tests.benchmarks.screenshot

horovod: $(READY) .venv-horovod
	PYTHONPATH=$(CURDIR)/.venv-horovod $(BIN)/pytest tests/extended/horovod_jobs.py

versions:
	tests/extended/versions.sh $(ARGS)

cases: $(READY)
	for case in more_replicas two_servers bad_machines ignite_clearml which_scheme; do \
		$(BIN)/python -m examples.cases.$$case || exit; \
	done

clean:
	rm -rf .venv* build dist *.egg-info scaleguard_logs lightning_logs

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@

.venv-horovod: | $(READY)
	tests/extended/build_horovod.sh $(abspath $(VENV)) $(CURDIR)/$@

# The peer that the benchmark measures against. It sees our environment, and adds nothing to it.
.venv-traceml: | $(READY)
	$(PYTHON) -m venv $@
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($@/bin/python -c 'import site; print(site.getsitepackages()[0])')/development.pth"
	$@/bin/pip install --quiet traceml-ai==0.5.0 || (rm -rf $@; exit 1)
