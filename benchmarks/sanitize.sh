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
log=$(mktemp)
trap 'rm "$log"' EXIT

sanitize() {
  compute-sanitizer --tool "$tool" --print-limit 0 --log-file "$log" "${PYTHON:-python}" "$@"
  grep SUMMARY "$log"
  [ "$tool" = racecheck ] || grep -q 'ERROR SUMMARY: 0 errors' "$log"
  # racecheck reports hazards inside cuBLAS's own Hopper kernels (nvjet). They are sorted out of the log, because
  # excluding those kernels from the check makes the sanitizer itself fail.
  if grep -E 'access at|Internal' "$log" | grep -v 'access at nvjet_'; then exit 1; fi
}

for tool in ${@:-memcheck racecheck}; do
  sanitize -m pytest -q -m gpu -k 'not more_than' tests/ops tests/engine/test_cuda_kernels.py
  # Generation adds only kernels without shared memory, which is all that racecheck looks at.
  [ "$tool" = racecheck ] || sanitize -c "$generation"
done
