"""`recommend`, which advises one cell, or with `by` a cell for each category."""

from collections.abc import Sequence
from typing import Any, overload

from thinklab.analysis.cells import By
from thinklab.analysis.mix import MixRecommendation, recommend_mix
from thinklab.analysis.price import GivenPrice
from thinklab.analysis.recommendation import Recommendation, recommend_from
from thinklab.analysis.source import RunView


@overload
def recommend(
    run: Any,
    tolerance: float = ...,
    *,
    by: None = ...,
    price: GivenPrice = ...,
    rule: str | None = ...,
    server: str | None = ...,
) -> Recommendation: ...
@overload
def recommend(
    run: Any,
    tolerance: float = ...,
    *,
    by: str | Sequence[str],
    price: GivenPrice = ...,
    rule: str | None = ...,
    server: str | None = ...,
) -> MixRecommendation: ...
def recommend(
    run: Any,
    tolerance: float = 0.02,
    *,
    by: By = None,
    price: GivenPrice = None,
    rule: str | None = None,
    server: str | None = None,
) -> Recommendation | MixRecommendation:
    """`run.recommend()` for a run or a table of samples. A table gives no request.

    Args:
        run: A run, or its table of samples.
        tolerance: As in `run.recommend`.
        by: As in `run.recommend`.
        price: As in `run.recommend`.
        rule: As in `run.recommend`.
        server: As in `run.recommend`.

    Example:
        thinklab.analysis.recommend(run.samples, tolerance=0.05)
    """
    source = RunView(run)
    if by is None:
        return recommend_from(source, source.grid(), tolerance, price=price, rule=rule, server=server)
    return recommend_mix(source, by, tolerance, price=price, rule=rule, server=server)
