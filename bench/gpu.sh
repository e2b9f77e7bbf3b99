#!/usr/bin/env bash
# Runs every check and benchmark that needs a GPU, from a bundle or a built checkout.
#
#     bench/gpu.sh FOLDER [PART...]
#
# Each part's output goes to FOLDER/PART.log. A part that fails does not stop the others. PYTHON
# names an interpreter that has PyTorch and NumPy. LLM_C, if set, names llm.c's train_gpt2cu.
set -uo pipefail

bench=$(cd "$(dirname "$0")" && pwd)
bin=$bench/../bin
[[ -d $bin ]] || bin=$bench/../build/bin
python=${PYTHON:-python3}

kernels() { "$bin/cuda_test" --gtest_filter='*Gpu*'; }
workers() {
  "$bin/comm_test" --gtest_filter='Nccl.*' && "$bin/launcher_test" --gtest_filter='*GpuWorkers*'
}
sanitizer() {
  for tool in memcheck racecheck; do
    compute-sanitizer --tool $tool --error-exitcode 1 "$bin/cuda_test" \
      --gtest_filter='Step.*InMixedPrecision/Gpu' || return
  done
}
profile() {
  for workload in gpt2-124m gpt2-124m-b4 llama-1b; do
    "$python" "$bench/bandwidth.py" $workload --device cuda || return
  done
}
curve() { "$python" "$bench/curve.py" gpt2-124m --device cuda; }
speed() {
  "$python" "$bench/run.py" --device cuda --json "$out/speed.json" ${LLM_C:+--llm-c "$LLM_C"}
}

parts=(kernels workers sanitizer profile curve speed)
usage="usage: bench/gpu.sh FOLDER [PART...], where the parts are: ${parts[*]}"
out=${1:?$usage}
shift
for part in "$@"; do
  [[ " ${parts[*]} " == *" $part "* ]] || { echo "$usage" >&2 && exit 2; }
done
# Without one, the tests would all be skipped, and pass.
nvidia-smi -L 2>/dev/null | grep ^GPU || { echo "This host has no GPU." >&2 && exit 2; }
mkdir -p "$out" || exit

status=0
for part in "${@:-${parts[@]}}"; do
  SECONDS=0
  if "$part" >"$out/$part.log" 2>&1; then result=passed; else result=FAILED status=1; fi
  echo "$part $result in $SECONDS s"
done
exit $status
