"""thinklab: how long should this model think?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thinklab import ops as ops
    from thinklab.analysis.comparison import compare as compare
    from thinklab.analysis.regression import check as check
    from thinklab.api import import_traces as import_traces
    from thinklab.api import load_run as load_run
    from thinklab.api import sweep as sweep
    from thinklab.budgets.completion import Completion as Completion
    from thinklab.budgets.dials import Effort as Effort
    from thinklab.budgets.dials import Prompted as Prompted
    from thinklab.budgets.early_exit import EarlyExit as EarlyExit
    from thinklab.budgets.early_exit import Probe as Probe
    from thinklab.budgets.rules import Rule as Rule
    from thinklab.chat.processor import ThinkingBudgetLogitsProcessor as ThinkingBudgetLogitsProcessor
    from thinklab.datasets.loading import load_dataset as load_dataset
    from thinklab.datasets.problems import Dataset as Dataset
    from thinklab.datasets.problems import Problem as Problem
    from thinklab.engine.loading import load_model as load_model
    from thinklab.engine.model import Model as Model
    from thinklab.errors import ThinklabError as ThinklabError
    from thinklab.errors import ThinklabWarning as ThinklabWarning
    from thinklab.grading.agreement import Agreement as Agreement
    from thinklab.grading.base import Grade as Grade
    from thinklab.grading.judge import Judge as Judge
    from thinklab.grading.kinds import grade as grade
    from thinklab.remote.audit import audit as audit
    from thinklab.remote.connection import connect as connect
    from thinklab.run import Run as Run
    from thinklab.study import Study as Study
    from thinklab.views.charts import plot as plot

__version__ = "0.2.0"

# Each name is imported at its first use, so that `import thinklab` is instant.
_HOMES = {
    "Agreement": "grading.agreement",
    "Completion": "budgets.completion",
    "Dataset": "datasets.problems",
    "EarlyExit": "budgets.early_exit",
    "Probe": "budgets.early_exit",
    "Effort": "budgets.dials",
    "Grade": "grading.base",
    "Judge": "grading.judge",
    "Model": "engine.model",
    "Problem": "datasets.problems",
    "Prompted": "budgets.dials",
    "Rule": "budgets.rules",
    "Run": "run",
    "Study": "study",
    "ThinkingBudgetLogitsProcessor": "chat.processor",
    "ThinklabError": "errors",
    "ThinklabWarning": "errors",
    "audit": "remote.audit",
    "check": "analysis.regression",
    "compare": "analysis.comparison",
    "connect": "remote.connection",
    "grade": "grading.kinds",
    "import_traces": "api",
    "load_dataset": "datasets.loading",
    "load_model": "engine.loading",
    "load_run": "api",
    "plot": "views.charts",
    "sweep": "api",
}
__all__ = ["ops", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("thinklab.ops")
    if name in _HOMES:
        return getattr(import_module(f"thinklab.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'thinklab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
