#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer: the kernel tests, and a generation with speculation and preemption.
set -euo pipefail
cd "$(dirname "$0")/.."
generation='
import thinklab as tl
questions = [problem.question for problem in tl.load_dataset("demo", limit=12)]
for drafts in (0, 4):
    model = tl.load_model("demo", backend="cuda", speculative_tokens=drafts, kv_cache_tokens=1024, max_batched_tokens=99)
    print(model.generate(questions, reasoning_max_tokens=24, response_max_tokens=4, seed=0)[0].total_tokens)'
for tool in ${@:-memcheck racecheck}; do
  sanitizer=(compute-sanitizer --tool "$tool" --error-exitcode 1)
  # racecheck reports hazards inside cuBLAS's own Hopper kernels, which are not ours to mend.
  [ "$tool" = racecheck ] && sanitizer+=(--kernel-name-exclude kns=nvjet)
  sanitizer+=("${PYTHON:-python}")
  "${sanitizer[@]}" -m pytest -q -m gpu -k 'not more_than' tests/ops tests/engine/test_cuda_kernels.py
  "${sanitizer[@]}" -c "$generation"
done
