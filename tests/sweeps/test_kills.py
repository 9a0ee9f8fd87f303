"""Sweeps killed at random moments. THINKLAB_KILLS sets how many."""

import os
import random
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest

import thinklab as tl
from tests.sweeps.helpers import assert_same_run, problems, sweep

KILLS = int(os.environ.get("THINKLAB_KILLS", 12))
SMALL, LARGE = {"thinking": [4], "data": problems(8)}, {"data": problems(12)}

# Forks a sweep for each folder that it reads, so that the kills land in the sweep and not among the imports.
FORKER = """
import os, sys, warnings
from tests.engine.scripted import erratic, scripted
from tests.sweeps.test_kills import LARGE, SMALL, sweep
import thinklab.api
from thinklab.runs import writer
from thinklab.sweeps.sources import base

warnings.simplefilter("ignore")
writer.SAVE_SECONDS = base.KEEP_SECONDS = 0
model = scripted(erratic, engine={"max_num_seqs": 6})
for line in sys.stdin:
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        for options in (SMALL, LARGE):
            sweep(line.strip(), model, **options)
        os._exit(0)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    sys.stdin.readline()  # the child's id stays taken until the kill has been sent
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "waitid"), reason="needs fork and SIGKILL")
@pytest.mark.filterwarnings("ignore:this model does not think")
def test_a_killed_sweep_opens_and_ends_with_the_rows_of_an_unbroken_one(tmp_path):
    unbroken, rng = sweep(tmp_path / "unbroken", **LARGE), random.Random(0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FORKER], cwd=Path(__file__).parents[2], **pipes) as forker:

        def attempt(folder, seconds):
            print(folder, file=forker.stdin, flush=True)
            child = int(forker.stdout.readline())
            if seconds is not None:
                time.sleep(seconds)
                os.kill(child, signal.SIGKILL)
            print(file=forker.stdin, flush=True)
            return int(forker.stdout.readline())

        attempt(tmp_path / "warm", 0)
        started = time.monotonic()
        assert attempt(tmp_path / "timed", None) == 0
        whole = time.monotonic() - started

        kills = partial = 0
        while kills < KILLS:
            folder, rows = tmp_path / f"after-{kills}", 0
            for _ in range(3):
                status = attempt(folder, whole * rng.random() ** 2 * 0.7)
                assert status in (0, -signal.SIGKILL)
                kills += status != 0
                if (folder / "run.json").exists():
                    with warnings.catch_warnings():
                        warnings.filterwarnings("error", ".*damaged")
                        run = tl.Run(folder)
                    assert len(run.samples) >= rows
                    # A row that ends before its sample is saved at once, and its verdict follows.
                    outputs = run.samples.drop(columns=["predicted", "correct", "score", "graded"])
                    assert len(outputs.merge(unbroken.samples)) == len(run.samples)
                    assert len(run.samples.merge(unbroken.samples)) == len(run.samples) - run.ungraded
                    rows, partial = len(run.samples), partial + (len(run.samples) > 0 and not run.complete)
            assert_same_run(sweep(folder, **LARGE), unbroken)
    assert partial > 0
