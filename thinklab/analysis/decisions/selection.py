"""Which cells may be chosen, and which of them lose no more than a tolerance against the baseline.

The tests share one error rate, by a fallback procedure. Each cell is tested at its own share, and a cell that passes
hands its share on to the next one in its chain.

A chain is the cells that differ only in their thinking budget, from the largest down. Most of a chain's share starts at
its largest budget, so adding budgets that are equally accurate hardly weakens the test. The rest is spread over all its
cells, so that a good budget can still pass beyond a bad one.

The settings of a built-in early exit also form a chain, from the latest exit down. Other settings, such as levels of
effort, have no known order. Each is a chain of its own, and they split their rule's share, as in Holm's procedure.
"""

import bisect
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from thinklab.analysis.decisions.deployment import Deployment
from thinklab.analysis.intervals import Moments, group_mean, problems_needed, sample_noise, samples_needed
from thinklab.analysis.price import Price, expense
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import counted, in_series
from thinklab.errors import InputError
from thinklab.notes import Note
from thinklab.runs.manifest import Size

LEAST_SAVING = 0.01  # of the baseline's tokens. A cell that saves less is not worth recommending
_MAIN_SHARE = 2 / 3  # of the error rate, for the thinking rules at their largest response budgets
_FIRST_SHARE = 0.6  # of a chain's share, for its largest budget, on top of an even split of the rest
_LAST_SHARE = 0.1  # the same for its smallest, since many models do well with hardly any thinking
_RECOVERY_Z = 2.0  # a cell that beats the next larger budget by this many standard errors breaks the trend
_HOPE_Z = 2.0  # standard errors of luck that a cell may count on in the rows to come
_NEXT_TO_NOTHING = 0.05  # an accuracy


class Candidates:
    """The cells of `rule`, or of all rules, that a request can express. `groups` are their indices in `scores`."""

    def __init__(self, scores: Scores, rule: str | None, server: str | None) -> None:
        if scores.baseline is None:
            raise InputError("This run has no finished samples yet. Run the same sweep again to continue it.")
        if rule is not None and rule not in scores.labels:
            labels = ", ".join(map(repr, scores.labels))
            raise InputError(f"This run has no rule {rule!r}. It has {labels}. Give one of these labels.", "rule")
        self.scores, self.baseline = scores, scores.cells.index(scores.baseline)
        self.deployment = Deployment(scores, server)
        asked = {group: cell for group, cell in enumerate(scores.cells) if rule in (None, cell.rule)}
        # Otherwise unlimited thinking would win only for lack of rivals.
        if (server is not None or rule is not None) and (reason := self.deployment.why_no_budget(asked.values())):
            raise InputError(f"No thinking budget of this run can be deployed as it was measured: {reason}.", "server")
        # No request carries a user's own early exit, but someone who asks for it by name can run it locally.
        runs_locally = rule is not None and server is None and scores.rule(rule).probing
        self.groups = [group for group, cell in asked.items() if runs_locally or self.deployment.can_express(cell)]
        self._left_out = [cell for group, cell in asked.items() if group not in (*self.groups, self.baseline)]

    def cell_fields(self, group: int, *, measured: bool = True) -> dict[str, Any]:
        """The fields of a `CellAdvice`. A cell that is not `measured` gets no request."""
        cell = self.scores.cells[group]
        to_send = self.deployment.to_send(cell, measured=measured)
        return {**cell._asdict(), **to_send, "server": self.deployment.server_name(cell)}

    def notes_on_the_rest(self) -> list[Note]:
        """A note on the cells that no request can express, if there are any, with each rule's obstacle."""
        if not self._left_out:
            return []
        by_rule = {cell.rule: self.deployment.obstacle(cell) or "no server has it" for cell in self._left_out}
        sentences = [f"The choice leaves out {counted(len(self._left_out), 'cell')} that no request can express."]
        for obstacle in dict.fromkeys(by_rule.values()):
            titles = [self.scores.titles[rule] for rule in by_rule if by_rule[rule] == obstacle]
            sentences.append(f"As for {in_series(titles)}: {obstacle}.")
        return [Note("cells_left_out", " ".join(sentences))]


class _ChainKey(NamedTuple):
    """What the cells of one chain have in common."""

    rule: str
    response: float
    fixed: str | int | None  # the setting if the budget varies, and the budget if the setting does


class Selection:
    """The tests of the candidates against the baseline. Cells are given by their groups in the scores."""

    def __init__(self, candidates: Candidates, price: Price | None = None, share: float = 1.0) -> None:
        scores = self._scores = candidates.scores
        self._alpha = share * scores.alpha
        self.differences = scores.difference.measured
        # A certificate must also hold if the baseline would have been right wherever it was cut short.
        self._cautious = self.differences
        if (scores.cut_short & scores.in_baseline).any():
            self._cautious = scores.moments(scores.per_unit(scores.score - scores.at_baseline(scores.hopeful_score)))

        # All of these are paired, so that a cell of a partial run that has met only short problems does not look cheap.
        baseline_tokens, spent = scores.at_baseline(scores.tokens), expense(scores, price)
        self.baseline_accuracy = scores.mean(np.where(scores.scored, scores.at_baseline(scores.score), np.nan))
        self.saving = scores.mean(scores.at_baseline(spent) - spent)  # in `expense`
        saves_tokens = scores.mean(baseline_tokens - scores.tokens) >= LEAST_SAVING * scores.mean(baseline_tokens)
        self._saves_enough = saves_tokens & (self.saving >= 0)
        # At [i, j], whether i is cheaper than j. Rounded, so that equal means summed in another order still tie.
        self.cheaper = scores.leads(scores.per_unit(spent), range(len(scores.cells))).round(9) < 0

        tested = [
            group for group in candidates.groups if group != candidates.baseline and self.differences.count[group]
        ]
        chains = _chains(scores, tested)
        self.chains, self._shares = list(chains.values()), _initial_shares(scores, chains)
        self._savers = [group for group in tested if self._saves_enough[group]]

    def certified(self, tolerance: float) -> set[int]:
        return self._passing(self._cautious, tolerance)

    def estimated(self, tolerance: float) -> set[int]:
        """The cells that look within the tolerance, both as measured and by the trend of their chain.

        Those that do so only because the baseline was cut short count only if there is no other saving.
        """
        if self._scores.awaits_baseline:
            return set()
        for differences in (self._cautious, self.differences):
            within = np.maximum(self._trend(differences), -differences.mean) <= tolerance + 1e-12
            groups = {group for chain in self.chains for group in chain if within[group]}
            if self.cheapest(groups, tolerance) is not None:
                break
        return groups

    def cheapest(self, groups: Iterable[int], tolerance: float) -> int | None:
        """The one that saves most, if any saves enough. Of equals, one without a setting, and then the largest.

        A cell that is never right is left out. So is one that is within the tolerance only because the baseline has
        next to nothing to lose.
        """
        accuracy = self.baseline_accuracy + self.differences.mean
        meaningful = (accuracy > 1e-12) & ~nothing_to_lose(np.maximum(accuracy, self.baseline_accuracy), tolerance)
        choices = [group for group in sorted(groups) if self._saves_enough[group] and meaningful[group]]

        def merit(group: int) -> tuple[int, float, bool, tuple[float, float]]:
            cell = self._scores.cells[group]
            return -self.cheaper[choices, group].sum(), round(self.saving[group], 9), cell.setting is None, cell.size

        return max(choices, key=merit, default=None)

    def safest(self) -> int | None:
        """Of the cells that save enough, the one that appears to lose least. Of equals, the cheapest."""
        losses = np.maximum(self._trend(self.differences), -self.differences.mean).round(9)
        return min(self._savers, key=lambda group: (losses[group], -self.saving[group]), default=None)

    def least_tolerance(self, group: int | None) -> float | None:
        """The smallest tolerance, in steps of 0.001, that certifies this cell or, given None, any saving."""

        def passing(thousandths: int) -> set[int]:
            certified = self.certified(thousandths / 1000)
            return certified if group is None else certified & {group}

        least = bisect.bisect_left(range(1001), True, key=lambda step: self.cheapest(passing(step), 0.0) is not None)
        if least > 1000 or self.cheapest(passing(least), least / 1000) is None:
            return None
        return least / 1000

    def problems_needed(self, group: int, tolerance: float, *, lossless: bool = False) -> int | None:
        """To certify the cell, if the true losses follow their trend or, if `lossless`, are nothing."""
        return problems_needed(
            self._cautious,
            self._true_differences(lossless),
            lambda differences: group in self._passing(differences, tolerance),
            more_than=self._cautious.count[group],
        )

    def samples_needed(self, group: int, tolerance: float, *, lossless: bool = False) -> int | None:
        """The same for samples of each of the cell's problems. With one so far, all its scatter is taken for noise."""
        if self._scores.is_greedy:
            return None
        return samples_needed(
            self._cautious,
            self._noise,
            self._true_differences(lossless),
            lambda differences: group in self._passing(differences, tolerance),
            now=int(self._samples[group]),
        )

    def certifiable(self, tolerance: float, size: Size) -> set[int]:
        """The cells that may still be certified once the run has this `size`, with luck and the whole error rate."""
        now = self._cautious
        more = 1 if self._scores.is_greedy else np.maximum(size.samples / self._samples, 1)
        then = replace(now.less_noisy(self._noise, more), count=np.full(len(now.count), size.problems))
        # The mean can still move by what it has yet to learn. Few problems may have missed a rare gain.
        with np.errstate(divide="ignore", invalid="ignore"):
            unseen = (1 - now.count / size.problems / more) / now.count**2
            movement = np.sqrt(np.maximum(now.second / now.count - then.second / then.count + unseen, 0))
        hopeless = -replace(then, mean=now.mean + _HOPE_Z * movement).lower(-1, self._alpha) > tolerance
        return {group for chain in self.chains for group in chain if not hopeless[group]}

    @cached_property
    def _samples(self) -> np.ndarray:
        """The most that a problem has, in each group."""
        most = np.ones(len(self._scores.cells), int)
        np.maximum.at(most, self._scores.unit_group, self._scores.unit_samples)
        return most

    @cached_property
    def _noise(self) -> np.ndarray:
        scores = self._scores
        differences = np.where(scores.counted, scores.score - scores.at_baseline(scores.hopeful_score), np.nan)
        noise = sample_noise(differences, scores.unit, len(scores.unit_group))
        return group_mean(noise, scores.unit_group, len(scores.cells))

    def _true_differences(self, lossless: bool) -> np.ndarray:
        losses = np.maximum(self._trend(self._cautious), 0)  # An apparent gain is not counted on.
        return np.zeros(len(losses)) if lossless else -losses

    def _trend(self, differences: Moments) -> np.ndarray:
        """The losses, smoothed so that they only grow along a chain. Then one unlucky cell hides no smaller budget.

        Real curves can dip and recover, so the smoothing starts afresh at a cell that clearly beats the one before.
        """
        from scipy.optimize import isotonic_regression

        losses, count = -differences.mean, differences.count
        for chain in self.chains:
            variance = (differences.second[chain] + 1 / count[chain]) / count[chain]
            recovers = np.diff(differences.mean[chain]) > _RECOVERY_Z * np.sqrt(variance[1:] + variance[:-1])
            for stretch in np.split(chain, np.flatnonzero(recovers) + 1):
                losses[stretch] = isotonic_regression(losses[stretch], weights=count[stretch]).x
        return losses

    def _passing(self, differences: Moments, tolerance: float) -> set[int]:
        """The fallback procedure, repeated until no more cells pass.

        The shares of the cells that have not passed always add up to alpha, and none of them ever shrinks. That keeps
        the chance of any false certificate at alpha.
        """
        passed: set[int] = set()
        while True:
            shares = np.zeros(len(self._shares))
            for chain in self.chains:
                handed_on = 0.0
                for group in chain:
                    handed_on += self._shares[group]
                    if group not in passed:
                        shares[group], handed_on = handed_on, 0.0
            if not shares.any():
                return passed
            worst_loss = -differences.lower(-1, self._alpha * shares / shares.sum())
            new = np.flatnonzero((shares > 0) & (worst_loss <= tolerance))
            if not len(new):
                return passed
            passed.update(new.tolist())


def more_samples_note(scores: Scores, needed: int) -> Note:
    if scores.unit_samples.max() > 1:
        return Note("samples_needed", f"About {needed} samples of each of the same problems would do instead.")
    text = f"If the differences are noise between samples, {needed} samples of each problem may do instead."
    return Note("samples_needed", text, "A second sample would tell." if needed > 2 else "")


def nothing_to_lose(accuracy: float | np.ndarray, tolerance: float) -> np.ndarray:
    """Whether an accuracy is so low that any cell would be within the tolerance of it."""
    return np.asarray(accuracy <= min(tolerance, _NEXT_TO_NOTHING))


def _chains(scores: Scores, groups: list[int]) -> dict[_ChainKey, list[int]]:
    cells = scores.cells
    chains: dict[_ChainKey, list[int]] = {}
    for group in sorted(groups, key=lambda group: (cells[group].size, scores.setting_rank(cells[group])), reverse=True):
        cell = cells[group]
        if scores.rule(cell.rule).ordered_settings:
            key = _ChainKey(cell.rule, cell.size[1], cell.thinking_budget)
        elif len({other.thinking_budget for other in cells if other.rule == cell.rule}) == 1:
            key = _ChainKey(cell.rule, math.inf, cell.setting)  # This chain runs over the response budgets.
        else:
            key = _ChainKey(cell.rule, cell.size[1], cell.setting)
        chains.setdefault(key, []).append(group)
    return chains


def _initial_shares(scores: Scores, chains: dict[_ChainKey, list[int]]) -> np.ndarray:
    """Each cell's share of the error rate. The chains of one rule and response budget split one share."""
    siblings = Counter((key.rule, key.response) for key in chains)
    is_main = {
        (rule, response): scores.rule(rule).thinks
        and response == max(key.response for key in chains if key.rule == rule)
        for rule, response in siblings
    }
    shares = np.zeros(len(scores.cells))
    for key, chain in chains.items():
        main = is_main[key.rule, key.response]
        within = np.full(len(chain), (1 - _FIRST_SHARE - _LAST_SHARE) / len(chain))
        within[0] += _FIRST_SHARE
        within[-1] += _LAST_SHARE
        rivals = list(is_main.values()).count(main) * siblings[key.rule, key.response]
        shares[chain] = within * (_MAIN_SHARE if main else 1 - _MAIN_SHARE) / rivals
    return shares
