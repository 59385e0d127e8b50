PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Development pins torch, so that timings and private names are the same for everyone.
TORCH := torch==2.13.0

# Each test process would otherwise compile all of ScaleGuard again.
unexport PYTHONDONTWRITEBYTECODE

# `make gpu` installs these from .whl, beside the torch and NumPy that PYTHON has.
GPU_PACKAGES := pytest pytest-timeout
GPU_PYTHON_VERSION ?= 3.12

.PHONY: demo test test-quick stress gpu wheels lint docs field accuracy simulated forecast-accuracy tuning production bench layouts horovod slurm versions cases screenshot clean

demo: $(READY)
	$(BIN)/python examples/demo.py
	@printf '\n=== A job that waits for its data: trying the fix, and proving it ===\n'
	$(BIN)/scaleguard tune --budget 3m -- $(BIN)/python examples/slow_loader.py

# tests/stages.py orders the tests by their markers. tests/test_lint.py runs `make lint`.
test: $(READY)
	$(BIN)/pytest -n 5 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-quick: $(READY)
	$(BIN)/pytest -n 2 -m quick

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
	$(BIN)/python -c "from scaleguard.diagnose.catalogue import reference; print(reference(), end='')" > docs/reference/rules.md
	$(BIN)/python -m tests.api_reference > docs/reference/api.md

field: .venv-field
	.venv-field/bin/pip install --quiet --force-reinstall --no-deps .
	.venv-field/bin/python -m tests.benchmarks.field $(ARGS)

accuracy: $(READY)
	$(BIN)/python -m tests.benchmarks.accuracy $(ARGS)

simulated: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.benchmarks.simulated $(ARGS)

forecast-accuracy: $(READY)
	$(BIN)/python -m tests.benchmarks.forecast_accuracy $(ARGS)

tuning: $(READY) .venv-field .venv-train-doctor
	.venv-field/bin/pip install --quiet --force-reinstall --no-deps .
	$(BIN)/python -m tests.benchmarks.tuning $(ARGS)

production: $(READY)
	$(BIN)/python -m tests.benchmarks.production $(ARGS)

bench: $(READY) .venv-traceml
	$(BIN)/python -m tests.benchmarks.overhead $(ARGS)

screenshot: $(READY)
	$(BIN)/python -m tests.benchmarks.screenshot

layouts: $(READY) .venv-deepspeed
	PYTHONPATH=$(CURDIR)/.venv-deepspeed PATH=$(CURDIR)/.venv-deepspeed/bin:$$PATH \
		$(BIN)/pytest tests/extended/layout_jobs.py

horovod: $(READY) .venv-horovod
	PYTHONPATH=$(CURDIR)/.venv-horovod $(BIN)/pytest tests/extended/horovod_jobs.py

slurm: $(READY)
	tests/extended/slurm.sh $(BIN)/pytest tests/extended/slurm_jobs.py

versions:
	tests/extended/versions.sh $(ARGS)

cases: $(READY)
	$(BIN)/python -m tests.benchmarks.cases $(ARGS)

clean:
	rm -rf .venv* .whl build dist *.egg-info scaleguard_logs lightning_logs

# pip would compile the packages on one core, with large folders of which the tests import little. Some packages hold
# files for other versions of Python, which do not compile.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(TORCH)
	$(BIN)/pip install --quiet --no-compile $(TORCH) --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j 0 -x '/(tests?|models|databricks|graph_objs)/' $(VENV) || true
	touch $@

.venv-gpu: pyproject.toml
	test -d .whl || $(MAKE) wheels GPU_PYTHON_VERSION=$$($(PYTHON) -c 'import platform; print(platform.python_version())')
	$(PYTHON) -m venv --clear --without-pip $@
	$(PYTHON) -c "import pathlib, torch; print(f'import site; site.addsitedir({str(pathlib.Path(torch.__file__).parents[1])!r})')" \
		> "$$($@/bin/python -c 'import site; print(site.getsitepackages()[0])')/machine.pth" || (rm -rf $@; exit 1)
	$(PYTHON) -m pip --python $@/bin/python install --quiet --no-index --find-links .whl --editable . $(GPU_PACKAGES) \
		|| (rm -rf $@; exit 1)

.venv-field: tests/benchmarks/field/requirements.txt pyproject.toml
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --requirement $< . || (rm -rf $@; exit 1)
	touch $@

# The trainers import DeepSpeed wherever they find it, so it stays out of the development environment.
.venv-deepspeed: | $(READY)
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --target $@ --no-build-isolation --no-deps \
		deepspeed==0.20.4 einops hjson msgpack ninja py-cpuinfo || (rm -rf $@; exit 1)

.venv-horovod: | $(READY)
	tests/extended/build_horovod.sh $(abspath $(VENV)) $(CURDIR)/$@

# The peer of `scaleguard tune`. It runs a job with that job's own Python.
.venv-train-doctor:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet train-doctor==0.2.0 || (rm -rf $@; exit 1)

# The peer that the benchmark measures against. It sees our environment, and adds nothing to it.
.venv-traceml: | $(READY)
	$(PYTHON) -m venv $@
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($@/bin/python -c 'import site; print(site.getsitepackages()[0])')/development.pth"
	$@/bin/pip install --quiet traceml-ai==0.5.0 || (rm -rf $@; exit 1)
