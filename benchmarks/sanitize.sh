#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer: the kernel tests, and a generation with speculation and preemption.
set -euo pipefail
cd "$(dirname "$0")/.."
generation='
import thinklab as tl
questions = [problem.question for problem in tl.load_dataset("demo", limit=12)]
for drafts in (0, 4):
    model = tl.load_model("demo", backend="cuda", speculative_tokens=drafts, kv_cache_tokens=1024, max_batched_tokens=99)
    print(model.generate(questions, reasoning_max_tokens=24, response_max_tokens=4, presence_penalty=1)[0].total_tokens)'
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cp -r thinklab kernels data tests pyproject.toml "$work"
cd "$work"

sanitize() {
  rm -f log.*
  PYTHONPATH=$work:${PYTHONPATH:-} compute-sanitizer --tool "$tool" --print-limit 0 --log-file log.%p "${PYTHON:-python}" "$@"
  grep -h SUMMARY log.*
  if [ "$tool" = memcheck ] && grep 'ERROR SUMMARY: [1-9]' log.*; then exit 1; fi
  # racecheck reports hazards inside cuBLAS's own Hopper kernels (nvjet). They are sorted out of the log, because
  # excluding those kernels from the check makes the sanitizer itself fail.
  if grep -hE 'access at|Internal' log.* | grep -v 'access at nvjet_'; then exit 1; fi
}

for tool in ${@:-memcheck racecheck}; do
  if [ "$tool" = racecheck ]; then
    # racecheck cannot follow a barrier that waits for cp.async. So in this copy the thread waits, and then arrives.
    sed -i 's/"cp.async.mbarrier.arrive.noinc.shared.b64 /"cp.async.wait_all; mbarrier.arrive.shared.b64 _, /' kernels/barrier.cuh
  fi
  sanitize -m pytest -q -n "${JOBS:-4}" --dist worksteal -m gpu -k 'not more_than' tests/ops tests/engine/test_cuda_kernels.py
  # Generation adds only kernels without shared memory, which is all that racecheck looks at.
  [ "$tool" = racecheck ] || sanitize -c "$generation"
done
