"""Warnings about a sweep's prompts, where they would measure something else than the user is likely to mean."""

import warnings

from thinklab.budgets.wording import BUDGET, QUESTION
from thinklab.datasets.problems import Dataset
from thinklab.errors import ThinklabWarning
from thinklab.grading.kinds import KINDS
from thinklab.sweeps.plan import Plan


def warn_of_wording(plan: Plan, data: Dataset) -> None:
    for name, text, call in (("prompt", plan.prompt, ""), ("system", plan.system, "system=")):
        if text and BUDGET in text:
            _warn(
                f"{BUDGET} in {name}= is sent as it stands, and no number takes its place. To tell the model each "
                f"thinking budget, move the text into a rule: rules=[tl.Prompted({call}{text!r})]"
            )
    own_systems = (turn["content"] for problem in data for turn in problem.messages if turn["role"] == "system")
    ordinary = {
        "prompt": {plan.prompt} if plan.prompt else {KINDS[problem.kind].prompt for problem in data},
        "system": set(own_systems) if plan.system is None else {plan.system},
    }
    for label, texts in {
        v.rule.label: t for v in plan.grid.variants if (t := v.rule.wording(v.thinking).texts)
    }.items():
        for name, text in texts.items():
            parts = sorted(part.strip() for each in ordinary[name] for part in each.split(QUESTION))
            if lacking := next((part for part in parts if part not in text), None):
                _warn(
                    f"the {name} of the rule {label!r} takes the place of the ordinary one, and lacks its words "
                    f"{lacking[:200]!r}. Repeat them in the rule, or its cells differ in more than the budget"
                )


def _warn(message: str) -> None:
    warnings.warn(message, ThinklabWarning, stacklevel=4)
