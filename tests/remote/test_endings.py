"""The softer endings on servers, by token ids and logit_bias, and their deployment."""

import math

import openai
import pytest

import thinklab as tl
from tests.engine.scripted import END, THINK, scripted
from tests.remote.helpers import cells
from tests.remote.standin import CLOSE, StandIn, encode
from tests.remote.test_penalties import Penalising, greedy
from tests.rules.test_endings import BAN, RAMP, rambling
from tests.server.helpers import chat, client_of, joined
from tests.sweeps.helpers import problems
from thinklab.errors import InputError
from thinklab.server import running

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")]
RULES = [tl.Rule("operator", grace=5), tl.Hint(" So,", at=0.5), BAN, RAMP, tl.EarlyExit("loop", every=4)]
FIELDS = {"max_tokens": 40, "temperature": 0.7}


@pytest.fixture(scope="module")
def model():
    return scripted(rambling, burst=3)


@pytest.fixture(scope="module")
def url(model):
    with running(model) as url:
        yield url


@pytest.fixture(scope="module")
def local(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("local")
    return tl.sweep(model, problems(2), rules=RULES, thinking=[12, None], out=out, progress=False, **FIELDS)


@pytest.mark.parametrize("direct", [False, True])
def test_a_sweep_over_http_has_the_local_tokens(direct, url, local, tmp_path):
    grid = {"rules": RULES, "thinking": [12, None], "direct": direct, "out": tmp_path, "progress": False}
    assert cells(tl.sweep(tl.connect(url, tokenizer="demo"), problems(2), **grid, **FIELDS)) == cells(local)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.title)
def test_the_recommended_request_gives_the_cell_on_thinklab_serve_and_other_servers_get_none(rule, url, local):
    advice = local.recommend(0.99, rule=rule.label)
    assert advice.server == "thinklab"
    row = local.samples.iloc[0]
    cell = local.completion(row.problem_id, thinking=advice.thinking_budget, rule=rule)
    messages = [{"role": "user", "content": local.problems[row.problem_id].question}]
    with client_of(url) as client:
        chunks = list(chat(client, messages, model="scripted", stream=True, seed=int(row.seed), **advice.request))
    assert [text.strip() for text in joined(chunks)] == [cell.thinking, cell.reply.strip()]

    elsewhere = local.recommend(0.99, server="fastdeploy")
    assert (elsewhere.thinking_budget, "rule" in elsewhere.request) == (None, False)


def test_a_logit_bias_of_the_request_holds_in_the_response_too(url):
    with client_of(url) as client:
        ask = {"prompt": [THINK], "model": "default", "max_tokens": 3}
        assert client.completions.create(**ask, logit_bias={END: 100}).choices[0].text == "</think>" * 3
        for fields in ({"logit_bias": {"704": 101}}, {"logit_bias": {"x": 1}}, {"logit_bias": {"99999": 1}}):
            with pytest.raises(openai.BadRequestError, match="logit_bias"):
                client.completions.create(**ask, extra_body=fields)


@pytest.mark.parametrize("presence", [0, 1.5])
def test_a_ramp_on_vllm_grows_token_by_token_and_ends_at_the_marker(presence, sweep):
    with Penalising() as server:
        remote = tl.connect(server.url, tokenizer="demo", concurrency=1)
        grid = {"max_tokens": 40, "prompt": "{question}", "presence_penalty": presence}
        run = sweep(remote, 1, rules=tl.Bias({CLOSE: 80}, start=0.2, ramp=True), thinking=[20], **grid)
    prompt, output = encode("<|im_start|>user\nSay 11.<|im_end|>\n<|im_start|>assistant\n"), []
    while CLOSE not in output:
        output = greedy(prompt, output, 1, presence, bias={CLOSE: 80 * max(len(output) - 4, 0) / 16})
    assert run.completion("p0", thinking=20).token_ids == greedy(prompt, output, 40 - len(output), presence)
    assert (run.samples.thinking_end.item(), 10 < len(output) < 20) == ("natural", True)


@pytest.mark.parametrize(
    ("options", "rule", "cause"),
    [
        ({}, tl.Bias({"1": -math.inf}, start=0.5), "logit_bias"),
        *(({"chat_only": True}, rule, "token ids") for rule in RULES),
        ({"server": "hosted", "tokenizer": None}, RULES[0], "tokens"),
    ],
)
def test_a_server_that_cannot_follow_one_is_refused_before_any_problem(options, rule, cause, sweep, tmp_path):
    with StandIn("FastDeploy") as server:
        remote = tl.connect(server.url, **{"tokenizer": "demo"} | options)
        with pytest.raises(InputError, match=cause):
            sweep(remote, rules=rule, thinking=[8, None])
    assert not (tmp_path / "run").exists()
