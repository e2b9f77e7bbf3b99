#!/usr/bin/env bash
# Runs the checks and benchmarks that need a GPU, from a bundle or a built checkout.
#
#     bench/gpu.sh FOLDER [PART...]
#
# PYTHON names the interpreter. `bench/gpu.sh --help` lists the parts.
exec "${PYTHON:-python3}" -u "$(dirname "$0")/gpu.py" "$@"
