"""States through bursts, on a scripted back end that moves them as `kernels/states.cuh` does. A state is its tokens."""

import dataclasses

import numpy as np
import pytest

import thinklab as tl
from tests.engine import scripted
from tests.engine.test_states import assert_all_given_back, watch
from tests.sweeps.helpers import completions, problems
from thinklab.engine.step import PAGE

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")


class WithStates(scripted.ScriptedBackend):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.capacity = dataclasses.replace(self.capacity, state_bytes=1)
        self._states, self._rings = {-1: []}, np.full((self.capacity.rows, 2 * PAGE), -1)

    def _run(self, step):
        self._at = np.array([use.source_at for use in step.states])
        return super()._run(step)._replace(states_at=None if step.prefill.any() else self._at)

    def _logits(self, step, live):
        logits, new = super()._logits(step, live), np.split(step.tokens, np.cumsum(step.lengths)[:-1])
        for row in np.flatnonzero(live):
            use, start, at = step.states[row], step.starts[row], self._at[row]
            ring = self._rings[use.slot]
            text = [*self._states[_as_of(use, at)], *ring[np.arange(at, start) % len(ring)], *new[row]]
            assert text == self._cache[step.page_table[row]].ravel()[: start + len(new[row])].tolist()
            self._at[row] = moved = (len(text) - step.draft_counts[row]) // PAGE * PAGE
            if moved > at:
                assert _as_of(use, moved) not in (-1, *(other.source for other in step.states))
                self._states[_as_of(use, moved)] = text[:moved]
            ring[np.arange(moved, len(text)) % len(ring)] = text[moved:]
        return logits


def _as_of(use, position):
    return use.source if position == use.source_at else use.target if position <= use.target_at else use.spare


def rambling(closing):
    """It repeats itself, which drafts need, and its next token depends on how many came before."""

    def make_scores(chat):
        def scores(history):
            logits = np.full(chat.vocabulary_size, -50.0)
            logits[[20 + (history[-1] + 1) % 5, 30 + len(history) % 7, scripted.END]] = 3, 0, closing
            return logits

        return scores

    return make_scores


def sweep(folder, closing, rules, **engine):
    model = scripted.scripted(rambling(closing), burst=32, engine=engine, chat_template=scripted.OPENING)
    reads = watch(model)
    grid = {"thinking": [0, 20, 50, 57, 90, 170], "response": [5], "temperature": 1.0, "top_p": 1.0, "max_tokens": 260}
    run = tl.sweep(model, problems(3), rules=rules, **grid, out=folder, progress=False)
    return model, completions(run), reads


@pytest.mark.parametrize("engine", [{}, {"speculative_tokens": 7}, {"max_num_seqs": 2, "speculative_tokens": 3}])
def test_forks_read_only_their_last_page_again(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(scripted, "ScriptedBackend", WithStates)
    model, _, reads = sweep(tmp_path, -50, ["operator"], **engine)
    assert len(reads) >= 3 * 4
    assert max(reads) <= 2 * PAGE
    assert (model.engine.counts.accepted_drafts > 100) == bool(engine)
    assert_all_given_back(model)


def test_discarded_bursts_probes_and_preemption_change_no_token(tmp_path, monkeypatch):
    rules = ["operator", "wait", tl.EarlyExit("agreement", 9, every=41, probe_tokens=3)]
    plain, expected, _ = sweep(tmp_path / "plain", -0.5, rules)
    assert {output.thinking_end for output in expected} >= {"natural", "budget"}
    monkeypatch.setattr(scripted, "ScriptedBackend", WithStates)
    model, found, _ = sweep(tmp_path / "tight", -0.5, rules, speculative_tokens=15, kv_cache_tokens=400)
    assert found == expected
    questions, fields = (
        [problem.question for problem in problems(3)],
        {"seed": [1, 2, 3], "temperature": 0.9, "top_p": 1.0, "max_tokens": 200},
    )
    for rule in rules[1:]:
        fields |= {"rule": rule, "reasoning_max_tokens": 120}
        assert model.generate(questions, **fields) == plain.generate(questions, **fields)
    assert model.engine.preemptions
    assert_all_given_back(model)


def test_many_rows_get_long_bursts_but_not_beside_many_short_forks(tmp_path, monkeypatch):
    monkeypatch.setattr(scripted, "ScriptedBackend", WithStates)
    engine = {"max_num_seqs": 80, "max_batched_tokens": 4096, "kv_cache_tokens": 30_000}
    model = scripted.scripted(rambling(-50), burst=32, engine=engine, chat_template=scripted.OPENING)
    tl.sweep(model, problems(34), thinking=[70, 150], response=[5], max_tokens=160, out=tmp_path, progress=False)
    bursts = [(len(step.lengths), step.burst) for step in model.engine.backend.steps if step.burst > 1]
    assert bursts[0] == (34, 64)
    assert {burst for rows, burst in bursts if rows > 34} <= set(range(33))
    assert any(rows > 34 for rows, _ in bursts)
    assert_all_given_back(model)


def test_a_trunk_ends_its_burst_at_its_close_and_so_keeps_its_state(tmp_path, monkeypatch):
    monkeypatch.setattr(scripted, "ScriptedBackend", WithStates)
    model = scripted.saying(
        lambda text: "</think>" if len(text) == 70 else "7" * (len(text) < 90), burst=32, chat_template=scripted.OPENING
    )
    reads = watch(model)
    run = tl.sweep(model, problems(1), thinking=[None], response=[5], out=tmp_path, progress=False)
    assert run.samples.thinking_end.tolist() == ["natural"]
    assert 0 < max(reads) <= PAGE
    assert model.engine.counts.generated_tokens <= run.samples.total_tokens.sum() + 2
