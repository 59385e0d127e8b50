PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Development pins torch, so that timings and private names are the same for everyone.
TORCH := torch==2.13.0

# The tests run in three groups. These check no timing and keep the cores busy.
UNTIMED := $(addprefix tests/,analyse cli diagnose present released scaling storage test_docs.py test_examples.py \
	test_packaging.py $(addprefix integrations/,clearml/test_sink.py lightning/test_autoload.py lightning/test_cli.py \
	lightning/test_packages.py tensorboard test_compile.py test_process.py test_sink_close.py \
	test_trainer_step.py test_users_objects.py))
# These time real transfers or real computing, and so run one at a time. The rest mostly sleep.
ALONE := $(addprefix tests/,launchers probe/test_probe.py selftest measure/test_on_gpu.py \
	$(addprefix integrations/,clearml/test_live.py test_rules.py test_techniques.py))
# `make gpu` installs these from .whl, beside the torch and NumPy that PYTHON has.
GPU_PACKAGES := pytest pytest-timeout
GPU_PYTHON_VERSION ?= 3.12

.PHONY: demo test stress gpu wheels lint docs accuracy forecast-accuracy bench horovod versions cases screenshot clean

demo: $(READY)
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -n 3 $(UNTIMED)
	$(BIN)/pytest -n 2 $(addprefix --ignore=,$(UNTIMED) $(ALONE))
	$(BIN)/pytest $(ALONE)

stress: $(READY)
	STRESS_TIMES=50 $(BIN)/pytest -n 3 tests/integrations/test_process.py

gpu: .venv-gpu
	status=0; \
	.venv-gpu/bin/python -m scaleguard selftest || status=1; \
	.venv-gpu/bin/python -m pytest tests/measure/test_on_gpu.py || status=1; \
	.venv-gpu/bin/python -m tests.benchmarks.overhead.on_gpu && exit $$status

wheels:
	$(PYTHON) -m pip download --quiet --dest .whl --only-binary=:all: --python-version $(GPU_PYTHON_VERSION) \
		. setuptools $(GPU_PACKAGES)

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
	rm -rf .venv* .whl build dist *.egg-info scaleguard_logs lightning_logs

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@

.venv-gpu: pyproject.toml
	test -d .whl || $(MAKE) wheels GPU_PYTHON_VERSION=$$($(PYTHON) -c 'import platform; print(platform.python_version())')
	$(PYTHON) -m venv --clear --without-pip $@
	$(PYTHON) -c "import pathlib, torch; print(f'import site; site.addsitedir({str(pathlib.Path(torch.__file__).parents[1])!r})')" \
		> "$$($@/bin/python -c 'import site; print(site.getsitepackages()[0])')/machine.pth" || (rm -rf $@; exit 1)
	$(PYTHON) -m pip --python $@/bin/python install --quiet --no-index --find-links .whl --editable . $(GPU_PACKAGES) \
		|| (rm -rf $@; exit 1)

.venv-horovod: | $(READY)
	tests/extended/build_horovod.sh $(abspath $(VENV)) $(CURDIR)/$@

# The peer that the benchmark measures against. It sees our environment, and adds nothing to it.
.venv-traceml: | $(READY)
	$(PYTHON) -m venv $@
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($@/bin/python -c 'import site; print(site.getsitepackages()[0])')/development.pth"
	$@/bin/pip install --quiet traceml-ai==0.5.0 || (rm -rf $@; exit 1)
