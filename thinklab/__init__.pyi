# The public names. `__init__.py` imports each at its first use.

from . import ops as ops
from .analysis.comparison import compare as compare
from .analysis.decisions.check import check as check
from .api import import_traces as import_traces
from .api import load_run as load_run
from .api import sweep as sweep
from .core.completion import Completion as Completion
from .core.problem import Problem as Problem
from .data.dataset import Dataset as Dataset
from .data.load import load_dataset as load_dataset
from .engine.loading import load_model as load_model
from .engine.model import Model as Model
from .errors import ThinklabError as ThinklabError
from .errors import ThinklabWarning as ThinklabWarning
from .grading.agreement import Agreement as Agreement
from .grading.base import Grade as Grade
from .grading.judge import Judge as Judge
from .grading.kinds import grade as grade
from .models.logits_processor import ThinkingBudgetLogitsProcessor as ThinkingBudgetLogitsProcessor
from .remote.audit import audit as audit
from .remote.connect import connect as connect
from .rules.base import Rule as Rule
from .rules.bias import Bias as Bias
from .rules.early_exit import EarlyExit as EarlyExit
from .rules.effort import Effort as Effort
from .rules.hint import Hint as Hint
from .rules.policy import Probe as Probe
from .rules.prompted import Prompted as Prompted
from .run import Run as Run
from .study import Study as Study
from .views.charts import plot as plot

__version__: str
