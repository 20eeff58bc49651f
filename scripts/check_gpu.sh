#!/usr/bin/env bash
# Checks and benchmarks kanext on this machine's GPU, without a network. See docs/cuda.md.
#
#   scripts/check_gpu.sh OUTPUT_DIRECTORY [STEP...]
#
# The steps are build, doctor, kernels, features, sanitizers, large and benchmark; the default is all.
# Each stops within 3 minutes, prints its result and writes a log. All but `build` can run alone,
# on a module that was built elsewhere and copied into kanext/.
set -uo pipefail

all_steps=(build doctor kernels features sanitizers large benchmark)
usage() {
  echo "usage: $0 OUTPUT_DIRECTORY [STEP...], where a STEP is one of: ${all_steps[*]}" >&2
  exit 2
}
[[ $# -ge 1 && $1 != -* ]] || usage
mkdir -p -- "$1" && output_directory=$(cd -- "$1" && pwd) || exit 2
shift
(($#)) || set -- "${all_steps[@]}"
for step; do
  [[ " ${all_steps[*]} " == *" $step "* ]] || usage
  if [[ -e $output_directory/$step.log ]]; then
    echo "$output_directory holds an earlier $step.log; give a new directory" >&2
    exit 2
  fi
done

cd "$(dirname "$0")/.." || exit 2
export PYTHON=${PYTHON:-python} PYTHONUNBUFFERED=1 output_directory
export PYTHONPATH="$PWD:$PWD/build/peers${PYTHONPATH:+:$PYTHONPATH}"

run_pytest() { "$PYTHON" -m pytest -q -p no:cacheprovider "$@"; }
run_in_parallel() { OMP_NUM_THREADS=2 run_pytest -n auto --maxprocesses 8 "$@"; }

run_build() { "$PYTHON" setup.py build_ext --inplace; }
run_doctor() { "$PYTHON" -m kanext doctor; }
run_features() { run_in_parallel tests/test_cuda_features.py; }
run_large() { run_pytest tests/test_cuda_hardware.py -k two_billion; }

run_kernels() {
  run_in_parallel tests/test_cuda_{hardware,layers,parity,convolutions}.py \
    tests/test_{autocast,certify_rounding,convolution_kernels}.py -k "hardware and not two_billion"
}

run_sanitizers() {
  local tool pid pids=() status=0
  for tool in memcheck racecheck synccheck; do
    # Without torch's caching allocator, memcheck sees where each tensor ends.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 9 \
      --launch-timeout 0 --print-limit 5 --kernel-name kns=kanext \
      "$PYTHON" -m pytest -q -p no:cacheprovider tests/test_cuda_{parity,convolutions}.py \
      -k "hardware and (test_whole_tiles or test_strides or test_tf32 or fill_vectors)" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
  return $status
}

run_benchmark() {
  local options=(--benchmark --device cuda ${ROUTE:+--route "$ROUTE"}) rows=${ROWS:-test_layer or test_memory}
  "$PYTHON" -c "import convkan, flashkan, inkan" ||
    echo "Peers are missing: run 'make build/peers' where there is a network."
  # The peers compile side by side into torch's cache, and then tune again on an idle GPU.
  export TORCHINDUCTOR_CACHE_DIR=$(mktemp -d)
  trap 'rm -rf "$TORCHINDUCTOR_CACHE_DIR"' EXIT
  TORCHINDUCTOR_COMPILE_THREADS=1 timeout 80 "$PYTHON" -m pytest -q -p no:cacheprovider -n logical \
    bench "${options[@]}" -k "($rows) and not test_memory" --rounds 1 &>/dev/null
  find "$TORCHINDUCTOR_CACHE_DIR" -name '*.best_config' -delete
  run_pytest bench "${options[@]}" -k "$rows" --rounds 5 --results "$output_directory"
}
export -f run_pytest run_in_parallel "${all_steps[@]/#/run_}"

# Without a GPU the tests would skip, and their steps would pass.
if [[ $* != build ]]; then
  "$PYTHON" -c "import torch; print(torch.cuda.get_device_name(), 'torch', torch.__version__)" || exit 1
fi
status=0
for step; do
  start=$SECONDS outcome=ok
  # An interrupt first, after which pytest still reports what it has.
  timeout --signal INT --kill-after 8 170 bash -c "run_$step" &>"$output_directory/$step.log" ||
    outcome="FAILED with status $? (124 is a timeout)"
  tail -n "$([[ $outcome == ok && $step != benchmark ]] && echo 1 || echo 40)" "$output_directory/$step.log"
  echo "== $step: $outcome, $((SECONDS - start)) s"
  [[ $outcome == ok ]] || status=1
done
exit $status
