#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer: the kernel tests, and a generation with speculation and preemption.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
generation='
import thinklab as tl
questions = [problem.question for problem in tl.load_dataset("demo", limit=12)]
for drafts in (0, 4):
    model = tl.load_model("demo", backend="cuda", speculative_tokens=drafts, kv_cache_tokens=1024, max_batched_tokens=99)
    print(model.generate(questions, reasoning_max_tokens=24, response_max_tokens=4, presence_penalty=1)[0].total_tokens)'
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

# Each part gets a sanitizer of its own, because pytest's worker processes hang under one.
"$python" -m pytest -q --collect-only -m gpu -k 'not more_than' tests/ops tests/engine/test_cuda_kernels.py |
  grep :: | split -n "r/${JOBS:-4}" - "$work/tests."

for tool in ${@:-memcheck racecheck}; do
  sanitize=(compute-sanitizer --tool "$tool" --print-limit 0 --log-file "$work/$tool.%p" "$python")
  started=()
  for part in "$work"/tests.*; do
    "${sanitize[@]}" -m pytest -q "@$part" &
    started+=($!)
  done
  # Generation adds only kernels without shared memory, which is all that racecheck looks at.
  [ "$tool" = racecheck ] || "${sanitize[@]}" -c "$generation"
  for process in "${started[@]}"; do wait "$process"; done
  grep -h SUMMARY "$work/$tool".*
  # racecheck reports hazards inside cuBLAS's own Hopper kernels (nvjet). They are sorted out of the log, because
  # excluding those kernels from the check makes the sanitizer itself fail.
  if grep -hE 'access at|Internal|ERROR SUMMARY: [1-9]' "$work/$tool".* | grep -v 'access at nvjet_'; then exit 1; fi
done
