# A front for CMakePresets.json. Each target first installs what it lacks.

JOBS ?= $(shell nproc)
INSTALL := cmake/install_packages.sh
SOURCE_FOLDERS := core kernels parallel comm runtime models launcher

# Two workers cannot share a GPU.
GPUS = $(if $(wildcard build/lib/libshardwright_cuda.so),$(shell nvidia-smi -L 2>/dev/null | grep -c ^GPU),0)
DEMO_DEVICES ?= $(if $(filter 1,$(GPUS)),1,2)

.PHONY: command demo test lint bundle bench everything configure clean
.NOTPARALLEL:

command: configure
	@cmake --build --preset command --parallel $(JOBS)

demo: command
	@find $(SOURCE_FOLDERS) -name '*.cc' -o -name '*.h' | LC_ALL=C sort | xargs cat >build/demo.txt
	build/bin/shardwright train --model gpt2-mini --data build/demo.txt --devices $(DEMO_DEVICES) \
	  --steps 200 --lr 1e-3 --warmup-steps 20 --lr-schedule cosine

test: everything
	@ctest --preset default --parallel $(JOBS)

lint: configure .venv/lint-installed
	@$(INSTALL) git clang-format-14 clang-tidy
	@cmake --build --preset default --target shardwright_rpc --parallel $(JOBS)
	@.venv/bin/python .ci/lint.py --jobs $(JOBS) $(if $(BASE),--base '$(BASE)')

bundle: everything
	@$(INSTALL) patchelf xz-utils
	@cmake/bundle.sh build

bench: everything .venv/bench-installed
	.venv/bin/python bench/run.py $(ARGS)

everything: configure
	@cmake --build --preset default --parallel $(JOBS)

configure:
	@$(INSTALL) $$(cat cmake/packages.txt)
	@cmake --preset default >/dev/null

clean:
	rm -rf build

.venv/bin/pip:
	@$(INSTALL) python3-venv
	python3 -m venv .venv

.venv/%-installed: cmake/requirements-%.txt | .venv/bin/pip
	.venv/bin/pip install --quiet --requirement $<
	@touch $@
