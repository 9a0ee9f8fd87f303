"""Estimates and decisions from a run, or from its table of samples."""

from thinklab.analysis.best import BestCell, best_cell
from thinklab.analysis.comparison import compare
from thinklab.analysis.efficiency import efficiency
from thinklab.analysis.mix import MixRecommendation
from thinklab.analysis.oracle import oracle
from thinklab.analysis.problems import problem_table, turned_wrong
from thinklab.analysis.recommendation import Recommendation
from thinklab.analysis.recommender import recommend
from thinklab.analysis.regression import Check
from thinklab.analysis.summary import format_summary, pareto_front, summarize
from thinklab.analysis.votes import sample_more

__all__ = [
    "BestCell",
    "Check",
    "MixRecommendation",
    "Recommendation",
    "best_cell",
    "compare",
    "efficiency",
    "format_summary",
    "oracle",
    "pareto_front",
    "problem_table",
    "recommend",
    "sample_more",
    "summarize",
    "turned_wrong",
]
