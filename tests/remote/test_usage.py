"""How a chat answer's text and `usage` become lengths."""

import json

import pytest

from thinklab.remote.usage import USUAL_MARKERS, read_said, rough_count, split


def said(message, **usage):
    return read_said({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}, USUAL_MARKERS)


@pytest.mark.parametrize(
    "usage",
    [
        {"completion_tokens": 110, "completion_tokens_details": {"reasoning_tokens": 100}},
        {"completion_tokens": 110, "reasoning_tokens": 100, "prompt_tokens": 5, "total_tokens": 115},
        {"completion_tokens": 10, "prompt_tokens": 5, "total_tokens": 115},
        {"completion_tokens": 10, "completion_tokens_details": {"reasoning_tokens": 100}},
        {"completion_tokens": 10, "prompt_tokens": 5, "total_tokens": 115, "reasoning_tokens": 100},
    ],
    ids=json.dumps,
)
def test_reasoning_counts_once_wherever_usage_has_it(usage):
    assert split(said({"content": "It is 7."}, **usage), rough_count, surely_thinks=False) == (100, 10, False)


@pytest.mark.parametrize(
    "message",
    [
        {"reasoning": "a b c", "content": "d"},
        {"content": "<think>\na b c\n</think>\n\nd"},
        {"content": "a b c</think>d"},
        {"content": [{"type": "thinking", "thinking": [{"text": "a b c"}]}, {"type": "text", "text": "d"}]},
    ],
    ids=json.dumps,
)
def test_without_a_split_the_total_is_shared_out_by_the_texts(message):
    answer = said(message, completion_tokens=8, completion_tokens_details={"reasoning_tokens": 0})
    assert (answer.thinking, answer.reply) == ("a b c", "d")
    assert split(answer, rough_count, surely_thinks=False) == (6, 2, True)


@pytest.mark.parametrize(
    ("reason", "stopped", "filtered"),
    [
        ("STOP", True, False),
        ("end_turn", True, False),
        ("max_tokens", False, False),
        ("content_filter: OTHER", False, True),
    ],
)
def test_a_services_own_word_for_the_end_is_understood(reason, stopped, filtered):
    answer = {"choices": [{"message": {"content": "7"}, "finish_reason": reason}], "usage": {"completion_tokens": 1}}
    assert read_said(answer, USUAL_MARKERS)[2:4] == (stopped, filtered)


def test_an_answer_inside_an_unclosed_thinking_is_no_response():
    assert said({"content": "<think>It is \\boxed{7}."}, completion_tokens=8).reply == ""
