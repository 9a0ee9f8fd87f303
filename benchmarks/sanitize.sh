#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer: the kernel tests, and a generation with speculation and preemption.
# Give "memcheck" or "racecheck" to run only one. The sanitizer's logs stay in the folder $LOGS.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
logs=${LOGS:-$(mktemp -d)}
generation='
import thinklab as tl
questions = [problem.question for problem in tl.load_dataset("demo", limit=12)]
fields = {"reasoning_max_tokens": 24, "response_max_tokens": 4, "presence_penalty": 1, "logprobs": True}
for drafts in (0, 4):
    model = tl.load_model("demo", backend="cuda", speculative_tokens=drafts, kv_cache_tokens=1024, max_batched_tokens=99)
    print(model.generate(questions, **fields)[0].total_tokens)'

for tool in ${@:-memcheck racecheck}; do
  # racecheck is too slow for the largest cases, which run the same kernels as the others.
  cases='not more_than'
  [ "$tool" = memcheck ] || cases+=' and not 10504 and not 1056 and not 300 and not real_size and not alone and not many'
  # Each part gets a sanitizer of its own, because pytest's worker processes hang under one.
  "$python" -m pytest -q --collect-only -m gpu -k "$cases" tests/ops tests/engine/test_cuda_*kernels.py |
    grep :: | split -n "r/${JOBS:-4}" - "$logs/tests-$tool."
  sanitize=(compute-sanitizer --tool "$tool" --print-limit 0 --log-file "$logs/$tool.%p" "$python")
  started=()
  for part in "$logs/tests-$tool".*; do
    "${sanitize[@]}" -m pytest -q "@$part" &
    started+=($!)
  done
  # Generation adds only kernels without shared memory, which is all that racecheck looks at.
  [ "$tool" = racecheck ] || "${sanitize[@]}" -c "$generation"
  for process in "${started[@]}"; do wait "$process"; done
  grep -h SUMMARY "$logs/$tool".*
  # racecheck reports hazards inside cuBLAS's own Hopper kernels (nvjet). They are sorted out of the log, because
  # excluding those kernels from the check makes the sanitizer itself fail.
  if grep -hE 'access at|Internal|ERROR SUMMARY: [1-9]' "$logs/$tool".* | grep -v 'access at nvjet_'; then exit 1; fi
done
