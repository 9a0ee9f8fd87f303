"""The rounds of a sweep with `until`, and how its looks share the chance of a false certificate.

The sizes of the rounds are fixed beforehand, and each look that may certify gets an equal share. So stopping at any of
them keeps the guarantee, and a resumed call takes the very same looks. Other calls on the folder get what is left.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from thinklab.core.cell import Cell
from thinklab.runs.manifest import Order, Rounds, Size
from thinklab.runs.settings import digest

_ALPHA = 0.05
_TAKEN = 0.8  # of the error rate that earlier calls have left. The rest is kept for later ones
_GROWTH = 1.4  # of the problems from round to round. Each round ends on a nearly empty batch, so they should be few
_FIRST_CERTIFICATE = 6  # over the tolerance: about the problems that certify a cell which always agrees
_FEWEST = 30  # problems


class Schedule:
    """`whole` is all that the call may generate, and `earlier` are the folder's orders.

    Attributes:
        sizes: Of the rounds.
        order: Of the present round.
    """

    def __init__(self, whole: Order, until: float, earlier: Sequence[Order] = ()) -> None:
        self.whole, self._submission = whole, whole.submission
        total, first = len(whole.problem_ids), max(math.ceil(_FIRST_CERTIFICATE / max(until, 1e-9)), _FEWEST)
        # The first two rounds are too small to certify. They only rule cells out, which risks no false certificate.
        counts = [first // 4, first // 2, *(round(first * _GROWTH**step) for step in range(total.bit_length() * 3))]
        self.sizes = [Size(count, 1) for count in counts if _FEWEST <= count < total / 1.2]
        most = whole.grid.samples
        self.sizes += [Size(total, min(2**step, most)) for step in range((most - 1).bit_length() + 1)]
        self._deciding = [size for size in self.sizes if size.problems >= min(first, total)]

        call = digest([until, whole.shuffle, most, sorted(map(repr, whole.grid.cells)), self._submission])[:16]
        calls = {order.rounds.call: order.rounds for order in earlier if order.rounds}
        # A call that was given up for another has lost its claim to the shares of its later looks.
        if call in calls and (calls[call].stopped or call == list(calls)[-1]):
            stored = next(order for order in earlier if order.rounds is calls[call])
            self.order = self._order(stored.size(), calls[call])
            return
        left = _ALPHA - sum(rounds.spent for rounds in calls.values())
        left *= min(2 * total / first, 1) ** 2  # a pilot can hardly certify, and so should take next to nothing
        spent = calls[call].spent if call in calls else 0.0
        self.order = self._order(self.sizes[0], Rounds(until, call, total, _TAKEN * left / len(self._deciding), spent))

    @property
    def rounds(self) -> Rounds:
        assert self.order.rounds is not None
        return self.order.rounds

    @property
    def number(self) -> int:
        """Of the present round, from 1."""
        return sum(size <= self.order.size() for size in self.sizes)

    @property
    def may_certify(self) -> bool:
        return self.order.size() in self._deciding

    @property
    def as_stopped(self) -> Order:
        """What the run holds if it stops here."""
        return self.order._replace(rounds=self.rounds._replace(stopped=True))

    def advance(self, going_on: Collection[Cell]) -> None:
        """After a look: to the next round of these cells, or to the stop if there are none."""
        order, rounds = self.order, self.rounds
        if self.may_certify and not rounds.stopped:
            rounds = rounds._replace(spent=rounds.spent + rounds.alpha)
        # New verdicts may reopen a settled cell, which then catches up first.
        following = self.number - any(order.size(cell) != order.size() for cell in going_on)
        if going_on and following < len(self.sizes):
            settled = {cell: order.size(cell) for cell in order.grid.cells if cell not in going_on}
            self.order = self._order(self.sizes[following], rounds._replace(settled=settled, stopped=False))
        else:
            self.order = order._replace(rounds=rounds._replace(stopped=True))

    def _order(self, size: Size, rounds: Rounds) -> Order:
        taken = set(self._submission[: size.problems])
        problem_ids = [problem_id for problem_id in self.whole.problem_ids if problem_id in taken]
        return Order(replace(self.whole.grid, samples=size.samples), problem_ids, self.whole.shuffle, rounds)
