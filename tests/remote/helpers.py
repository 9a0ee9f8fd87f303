import pandas as pd
import pytest

import thinklab as tl


def sure_and_late(probes, setting):
    return probes[-1].confidence > 0.9 and len(probes[-1].thinking) > setting


EXITS = [
    tl.EarlyExit("confidence", [0.5, 0.99], 24),
    tl.EarlyExit("agreement", 2, 24),
    tl.EarlyExit(sure_and_late, 100, 24),
]


def cells(run):
    return [
        run.completion(r.problem_id, r.sample, r.thinking_budget, r.response_budget, r.rule, setting)
        for r in run.samples.itertuples()
        for setting in [None if pd.isna(r.setting) else r.setting]
    ]


def assert_same_cells(local, remote, *, tolerance=1e-3, lacks_eos=False):
    """The tokens and their log-probabilities, with NaN in the same places, and the probes."""
    for ours, theirs in zip(cells(local), cells(remote), strict=True):
        assert theirs == ours
        end = -1 if lacks_eos else None
        assert theirs.logprobs[:end] == pytest.approx(ours.logprobs[:end], abs=tolerance, nan_ok=True)
    pd.testing.assert_frame_equal(remote.probes(), local.probes(), atol=tolerance)
