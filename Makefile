PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Development pins torch, so that timings and private names are the same for everyone.
TORCH := torch==2.13.0

# Each test process would otherwise compile all of ScaleGuard again.
unexport PYTHONDONTWRITEBYTECODE

# The tests run in three groups. These check no timing and keep the cores busy.
UNTIMED := $(addprefix tests/,analyse cli diagnose goodput/test_account.py goodput/test_joining.py present released scaling storage trial tune test_docs.py test_examples.py \
	test_packaging.py $(addprefix integrations/,clearml/test_plots.py clearml/test_server.py clearml/test_sink.py \
	automatic/test_found_loops.py automatic/test_wasted_work.py test_gan.py test_loggers.py test_weights.py \
	lightning/test_autoload.py lightning/test_cli.py lightning/test_packages.py tensorboard test_compile.py \
	test_process.py test_same_process.py test_sink_close.py test_trainer_step.py test_users_objects.py))
# These time real transfers or real computing, and so run one at a time. The rest mostly sleep.
ALONE := $(addprefix tests/,launchers measure/test_on_gpu.py \
	measure/test_stack_sampler.py cli/test_tune.py::test_a_straggler_is_named_and_costs_no_trial \
	$(addprefix integrations/,clearml/test_live.py test_rules.py test_sharding_on_gpus.py test_techniques.py))
# So do these, which expect no warning in short steps. Beside other tests, ScaleGuard rightly sees `cpu-contention`.
ALONE += $(addprefix tests/integrations/test_simulated_gpus.py::,test_a_healthy_job_whose_stalls_the_queue_hides \
	test_synchronising_after_large_kernels_is_no_fault test_a_synchronisation_that_keeps_the_host_from_running_ahead)
ALONE += tests/integrations/test_collectives.py::test_a_wait_that_cannot_be_timed_leaves_the_rest_and_keeps_the_job_from_being_called_healthy
# These start many interpreters, and repeat from end to end what quicker tests check in parts.
LONG := $(addprefix tests/,selftest/test_selftest.py test_examples.py probe/test_probe.py \
	probe/test_lazy_connection.py integrations/test_endings.py::test_a_slow_start_is_named_and_the_parts_add_up \
	cli/test_scale.py::test_an_endless_job_with_a_straggler_is_measured_as_by_a_stopwatch \
	cli/test_tune.py::test_a_starved_job_is_tuned_and_runs_as_fast_with_the_saved_file \
	cli/test_scale.py::test_a_size_that_hangs_is_explained_and_ended \
	integrations/clearml/test_live.py::test_short_runs_do_not_wait_for_the_sdks_cycle_and_all_arrives \
	integrations/clearml/test_sink.py::test_report_takes_a_task_id_from_a_server \
	integrations/tensorboard/test_tab.py::test_the_tab_shows_the_culprit_and_follows_a_live_run \
	launchers/test_run.py::test_spawned_children launchers/test_byteps_stand_in.py \
	launchers/test_run.py::test_accelerate_launch_with_an_unchanged_script \
	launchers/test_trainer_launchers.py::test_lightnings_own_launcher_needs_no_code_change)
# These start no job.
QUICK := $(addprefix tests/,analyse diagnose storage)
PYTEST := $(BIN)/pytest $(addprefix --deselect=,$(LONG))
# `make gpu` installs these from .whl, beside the torch and NumPy that PYTHON has.
GPU_PACKAGES := pytest pytest-timeout
GPU_PYTHON_VERSION ?= 3.12

.PHONY: demo test test-quick test-long stress gpu wheels lint docs field accuracy simulated forecast-accuracy tuning production bench layouts horovod slurm versions cases screenshot clean

demo: $(READY)
	$(BIN)/python examples/demo.py
	@printf '\n=== A job that waits for its data: trying the fix, and proving it ===\n'
	$(BIN)/scaleguard tune --budget 3m -- $(BIN)/python examples/slow_loader.py

# The linters run beside the group that checks no timing.
test: $(READY)
	$(MAKE) lint & linting=$$!; \
	$(PYTEST) -n 3 --dist worksteal $(UNTIMED) $(addprefix --deselect=,$(ALONE)); status=$$?; \
	wait $$linting && exit $$status
	$(PYTEST) -n 3 --dist worksteal $(addprefix --ignore=,$(UNTIMED)) $(addprefix --deselect=,$(ALONE))
	$(PYTEST) $(ALONE)

test-quick: $(READY)
	$(PYTEST) -n 2 $(QUICK)

test-long: $(READY)
	$(BIN)/pytest $(LONG)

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
