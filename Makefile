# A front for CMakePresets.json. Each target first installs what it lacks.

JOBS ?= $(shell nproc)
INSTALL := cmake/install_packages.sh
# Under another name, so that `make -n` does not run the recipes that use it.
SUBMAKE := $(MAKE) --no-print-directory
SOURCE_FOLDERS := core kernels parallel comm runtime models launcher
SITE_PACKAGES := .venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# Two workers cannot share a GPU.
GPUS = $(if $(wildcard build/lib/libshardwright_cuda.so),$(shell nvidia-smi -L 2>/dev/null | grep -c ^GPU),0)
DEMO_DEVICES ?= $(if $(filter 1,$(GPUS)),1,2)

.PHONY: command executable demo test test-long gpu-coverage lint bundle bench bench-real-work bench-operations bench-planning bench-fine-tune bench-extending bench-importing docs everything test-ready configure packages test-programs clean
.NOTPARALLEL:

command: configure
	@cmake --build --preset command --parallel $(JOBS)

executable: configure
	@cmake --build --preset command --parallel $(JOBS) --target shardwright

# Without a GPU it needs neither CUDA's modules nor the Python package.
demo: $(if $(shell command -v nvidia-smi),command,executable)
	@find $(SOURCE_FOLDERS) -name '*.cc' -o -name '*.h' | LC_ALL=C sort | xargs cat >build/demo.txt
	build/bin/shardwright train --model gpt2-mini --data build/demo.txt --devices $(DEMO_DEVICES) \
	  --device $(if $(filter 0,$(GPUS)),cpu,cuda) \
	  --steps 200 --lr 1e-3 --warmup-steps 20 --lr-schedule cosine

# ctest names the tests that it skips, but a pytest file is one test to it, so grep names the rest.
test: test-ready
	@ctest --preset default --parallel $(JOBS)
	@grep '^SKIPPED ' build/Testing/Temporary/LastTest.log || true

# ARGS are pytest's, and choose among the tests in tests/long alone.
test-long: test-ready
	$(if $(ARGS),,ctest --preset long --parallel $(JOBS))
	SHARDWRIGHT_CACHE=$(CURDIR)/build/kernel-cache .venv/bin/python -m pytest tests/long $(ARGS)

# The next `make` builds without the counters again.
gpu-coverage: configure .venv/test-installed
	@$(INSTALL) gcovr
	@cmake --preset default -DSHARDWRIGHT_COVERAGE=ON >/dev/null
	@cmake --build --preset default --parallel $(JOBS)
	@find build -name '*.gcda' -delete
	@ctest --preset all --parallel $(JOBS) -R 'OnFakeGpus|^gpu\.|^Nvrtc\.|Cuda|Nccl'
	gcovr --filter kernels/cuda/ --filter comm/nccl/ --fail-under-line 90 build/kernels build/comm

lint: command .venv/lint-installed
	@$(INSTALL) git clang-format-14 clang-tidy
	@.venv/bin/python .ci/lint.py --jobs $(JOBS) $(if $(BASE),--base '$(BASE)')

bundle: everything
	@$(INSTALL) patchelf xz-utils
	@cmake/bundle.sh build

bench: everything .venv/bench-installed
	.venv/bin/python bench/run.py $(ARGS)
	$(if $(ARGS),,.venv/bin/python bench/python_api.py)

bench-real-work: everything .venv/bench-installed
	.venv/bin/python bench/run.py $(or $(ARGS),padded packed window vit convnext mobilenet)

bench-operations: everything .venv/test-installed test-programs
	.venv/bin/python bench/operations.py $(ARGS)
	$(if $(ARGS),,.venv/bin/python bench/data.py)
	$(if $(ARGS),,.venv/bin/python bench/soak.py)

bench-fine-tune: everything .venv/bench-installed
	.venv/bin/python bench/fine_tune.py $(ARGS)
	$(if $(ARGS),,.venv/bin/python bench/prepare.py)

bench-extending: everything .venv/bench-installed
	.venv/bin/python bench/extending.py $(ARGS)

bench-importing: everything .venv/bench-installed
	.venv/bin/python bench/importing.py $(ARGS)

bench-planning: command
	.venv/bin/python bench/planning.py $(ARGS)

docs: command .venv/test-installed
	.venv/bin/python -P python/make_reference.py >docs/ops.md
	.venv/bin/python -P python/make_operators.py >docs/operators.md

everything: configure
	@cmake --build --preset default --parallel $(JOBS)

# The downloads mostly wait for the network, so they run during the build.
test-ready: configure
	@$(SUBMAKE) .venv/test-installed test-programs & downloads=$$!; \
	  cmake --build --preset default --parallel $(JOBS); built=$$?; \
	  wait $$downloads && exit $$built

configure: packages .venv/build-installed
	@cmake --preset default >/dev/null
	@echo '$(CURDIR)/build/python' >"$$($(SITE_PACKAGES))/shardwright-build.pth"

packages:
	@$(INSTALL) $$(cat cmake/packages.txt)

# The servers are only unpacked, since their packages would start them. Their libraries are installed.
test-programs:
	@$(INSTALL) iproute2 libonnx-testdata libpam0g libreadline8 slurm-wlm-basic-plugins
	@cmake/unpack_packages.sh build/unpacked munge prometheus slurm-client slurmctld slurmd

clean:
	rm -rf build

.venv/bin/pip: | packages
	python3 -m venv .venv

.venv/%-installed: cmake/requirements-%.txt | .venv/bin/pip
	.venv/bin/pip install --quiet $(PIP_OPTIONS) --requirement $<
	@touch $@

.venv/test-installed: | .venv/test-data-installed
.venv/test-data-installed: PIP_OPTIONS = --no-deps
