"""A scripted model whose chat template has a level and a budget, and rules that turn them."""

import thinklab as tl
from tests.engine.scripted import erratic, scripted

TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATE = (
    "{% set level = reasoning_effort | default('medium') %}"
    "{% if level not in ('low', 'medium', 'high') %}{{ raise_exception('Choose low, medium or high.') }}{% endif %}"
    "Effort {{ level }}.{% if thinking_budget is defined %} Budget {{ thinking_budget }}.{% endif %}\n" + TURNS
)
EFFORT = tl.Effort(["low", "medium", "high"])
ASKED = tl.Prompted("{question}\nThink for at most {budget} tokens.", label="asked")
TOLD = tl.Prompted(template_argument="thinking_budget", label="told")
SYSTEM = tl.Prompted(system="You have {budget} tokens.", label="system")
RULES = ["operator", EFFORT, ASKED, TOLD, SYSTEM, "off"]


def dialled(template=TEMPLATE, scores=erratic, **options):
    return scripted(scores, chat_template=template, **options)


def completion(run, row):
    return run.completion(row.problem_id, row.sample, row.thinking_budget, row.response_budget, row.rule, row.setting)
