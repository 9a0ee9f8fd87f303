"""The cells that a decision may choose from, and what must be said of the others and of the chosen one."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from thinklab.analysis.cells import SampleGrid
from thinklab.analysis.deployment import Deployment
from thinklab.analysis.source import RunView
from thinklab.analysis.summary import counted, in_percent
from thinklab.errors import InputError


class Candidates:
    """The cells of `rule`, or of all rules, that a request can express. `places` are their indices in the grid."""

    def __init__(self, source: RunView, grid: SampleGrid, rule: str | None, server: str | None) -> None:
        if grid.baseline is None:
            raise InputError("This run has no finished samples yet. Run the same sweep again to continue it.")
        if rule is not None and rule not in list(grid.mechanisms):
            labels = ", ".join(map(repr, grid.mechanisms))
            raise InputError(f"This run has no rule {rule!r}. It has {labels}. Give one of these labels.", "rule")
        self._grid, self.baseline = grid, grid.baseline
        self._wanted = [index for index, cell in enumerate(grid.cells) if rule in (None, cell.rule)]
        self.deployment = Deployment(source, grid, server)
        if server is not None or rule is not None:
            self.deployment.require_a_budget(grid.cells[index] for index in self._wanted)
        # A user's own function has no request, but one who asks for it by name can run it.
        by_name = rule is not None and server is None and grid.exits(rule)
        self.places = [index for index in self._wanted if by_name or self.deployment.can_express(grid.cells[index])]

    def left_out(self) -> Iterator[str]:
        grid = self._grid
        if cells := [grid.cells[i] for i in self._wanted if i not in self.places and grid.cells[i] != grid.baseline]:
            labels = ", ".join(dict.fromkeys(cell.rule for cell in cells))
            thinking = (cell for cell in cells if grid.thinks(cell.rule))  # off has a note of its own
            why = "".join(f": {reason}" for reason in islice(filter(None, map(self.deployment.obstacle, thinking)), 1))
            count = counted(len(cells), "cell")
            yield f"The choice leaves out {count} that no request can express (rule {labels}){why}."


def cell_notes(grid: SampleGrid, index: int) -> Iterator[str]:
    cell = grid.cells[index]
    if probes := grid.mean(grid.probe_tokens)[index]:
        yield f"Its tokens include the {probes:,.0f} that its probes decode, on average."
    if grid.mechanisms[cell.rule].rewords and cell.thinking_budget is not None:
        share = grid.mean(grid.numbers("thinking_tokens") > cell.thinking_budget)[index]
        overran = f": {in_percent(share)} of the outputs thought for longer" if share > 0 else ""
        yield f"The prompt states this budget, and nothing enforces it{overran}."
