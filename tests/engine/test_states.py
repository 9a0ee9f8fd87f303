"""Forks, probes, drafts and preemption on models whose layers keep a state that cannot be wound back."""

import numpy as np
import pytest

import thinklab as tl
from tests.engine.checkpoints import rewrite
from tests.engine.transformers_backend import small
from tests.sweeps.test_cells_equal_requests import assert_cells_equal_requests, by_generate
from thinklab.core.sampling import Sampling
from thinklab.engine.step import PAGE
from thinklab.models.base import Continuation

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
BACKENDS = [("qwen3.5", "int8"), ("qwen3.5", "numpy"), ("gpt-oss", "numpy")]
FIELDS = {"temperature": 0.3, "max_tokens": 120}  # cool enough to repeat itself, which drafts need


def endless(name, tensor):
    if name == "lm_head.weight":
        tensor[small.EOS - 2 :] = 0
    return {name: tensor}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {name: tmp_path_factory.mktemp("model") for name in ("qwen3.5", "gpt-oss")}
    for name, folder in found.items():
        small.write(folder, small.ARCHITECTURES[name])
        rewrite(folder, endless)
    return found


@pytest.fixture(params=BACKENDS, ids="-".join)
def load(request, folders):
    name, backend = request.param
    return lambda **options: tl.load_model(folders[name], backend=backend, **{"speculative_tokens": 0} | options)


def watch(model):
    """Returns a list that gains how many tokens each request reads when it starts, or starts again, past its prompt."""
    start, reads = model.engine.backend.start, []

    def watched(step):
        reads.extend(step.lengths[step.prefill & (np.array(list(map(len, step.texts))) > 60)].tolist())
        return start(step)

    model.engine.backend.start = watched
    return reads


def assert_all_given_back(model):
    scheduler = model.engine.scheduler
    assert (scheduler.pool.available, scheduler.states.pool.available) == (
        scheduler.pool.size,
        scheduler.states.pool.size,
    )


def test_forks_start_from_their_trunks_state_and_equal_direct_requests(load, tmp_path):
    model = load(max_num_seqs=3)  # so that the trunks must give way
    reads = watch(model)
    rules = ["operator", tl.Rule("operator", inject="So.</think>"), tl.Rule("operator", inject="\n</think>\n")]
    grid = {"thinking": [0, 50, 57, 90, None], "response": [18], "rules": rules}
    run = tl.sweep(model, small.problems(3), **grid, out=tmp_path, progress=False, **FIELDS)
    assert len(reads) >= 3 * 3 * 3
    assert max(reads) <= PAGE + 5  # its last page, and what was injected
    assert_all_given_back(model)
    assert_cells_equal_requests(run, load(), by_generate, **FIELDS)


def test_a_fork_that_replaces_the_close_finds_its_state(load):
    trunk = load().generate("Hi", seed=0, **FIELDS)[0].token_ids
    late = next(token for at, token in enumerate(trunk) if at > 60 and token not in trunk[:at])
    model = load()
    prompt, reads = small.prompt_of(model, "Hi"), watch(model)
    model.chat.markers.end.ids = (late,)  # these models never close, so another token stands in
    with model.session() as session:
        for prefix in ([], [*trunk[: trunk.index(late)], 5]):
            session.submit(0, Continuation(prompt, prefix, 120 - len(prefix), Sampling(0.3), 0, False))
            while not session.poll():
                pass
    assert 0 < max(reads) <= PAGE


def test_drafts_chunks_and_preemption_change_no_token(load):
    questions, seeds = [problem.question for problem in small.problems(4)], [0, 1, 2, 3]
    expected = load().generate(questions, seed=seeds, **FIELDS)
    model = load(speculative_tokens=15, kv_cache_tokens=384, max_batched_tokens=45, max_num_seqs=5)
    # The last request has the first one's tokens, and so its states' hashes.
    assert model.generate([*questions, questions[0]], seed=[*seeds, 0], **FIELDS) == [*expected, expected[0]]
    assert model.engine.preemptions > 0
    assert model.engine.counts.drafted_tokens > 100
    assert_all_given_back(model)


@pytest.mark.parametrize("right", [3, 15])
def test_accepted_and_rejected_drafts_on_both_sides_of_a_page(load, right, monkeypatch):
    from thinklab.engine import drafts

    plain = load()
    prompt = small.prompt_of(plain, "Hi")
    expected = plain.generate([prompt], seed=0, **FIELDS)
    text = prompt + expected[0].token_ids

    def propose(tokens, count):
        ahead = text[len(tokens) :][:right] + [7] * count
        return [drafts.Draft(token, 1, place) for place, token in enumerate(ahead[:count])]

    monkeypatch.setattr(drafts, "propose", propose)
    model = load(speculative_tokens=15)
    assert model.generate([prompt], seed=0, **FIELDS) == expected
    assert model.engine.counts.accepted_drafts > 80


def test_a_request_goes_back_to_its_state_after_each_probe(load, tmp_path):
    rule = tl.EarlyExit("confidence", settings=[0.999], every=23)
    model = load(max_num_seqs=3)
    data = tl.Dataset([tl.Problem(f"p{i}", "7 and " * i, "1") for i in (1, 4, 5)], name="sums", prompt="{question}")
    run = tl.sweep(model, data, thinking=None, rules=rule, response=[4], out=tmp_path, progress=False, **FIELDS)
    assert len(run.probes()) >= 9
    direct = load(max_num_seqs=2, speculative_tokens=3)
    reads = watch(direct)
    assert_cells_equal_requests(run, direct, by_generate, **FIELDS)
    assert len(reads) >= 9
    assert max(reads) <= 2 * PAGE
    assert_all_given_back(direct)


def test_a_stored_run_takes_more_budgets_in_a_new_engine(load, tmp_path):
    options = {"response": [9], "out": tmp_path, "progress": False} | FIELDS
    tl.sweep(load(), small.problems(2), thinking=[70], **options)
    run = tl.sweep(load(max_batched_tokens=40), small.problems(2), thinking=[20, 45, 70, 100], **options)
    assert_cells_equal_requests(run, load(), by_generate, **FIELDS)
