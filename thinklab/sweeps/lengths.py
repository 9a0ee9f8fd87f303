"""How long samples last, judged from those that have finished and from those that are still going.

Short samples finish first, so the mean of the finished ones is far too low. This is a survival estimate instead: for
each range of ages, the rate at which samples of that age finish. Past the oldest age seen, the last rate slowly rises.
"""

import numpy as np

_BIN = 0.15  # the width of a range of ages, in log units
_REACH = 3.5  # how far past the oldest age a sample may last, in log units
_USUAL_RATE = 1.8  # finishes per log unit of age, in the long tail of a reasoning model's lengths
_LONG, _THINNING = 2000, 0.25  # below so many tokens that rate is higher, since short outputs vary less
_USUAL_WEIGHT = 4.0  # that rate counts as much as this many finished samples
_RISE = 1.0  # of the rate, with each log unit past the oldest age
_DOUBT = 0.55  # of the rate in the tail, in log units
_RECENT_BINS = 3
_LOOP_CHANCE, _LOOP_AGE = 0.6, 8000  # that some samples loop, once one is so many tokens long
_LOOP_SHARES = 0.02, 0.15  # of the samples that then do


class Lengths:
    """Many guesses at the distribution, which differ as far as the evidence leaves room.

    Each sample was watched from the age in `entered` to that in `reached`, where it `finished` or is still going.
    """

    def __init__(
        self,
        entered: np.ndarray,
        reached: np.ndarray,
        finished: np.ndarray,
        guesses: int,
        random: np.random.Generator,
        *,
        in_tokens: bool,
    ) -> None:
        self._random = random
        self._floor = max(reached[finished].min(), 1e-3 * reached.max()) * np.exp(-_BIN / 2)
        first, last = self._place(entered), self._place(reached)
        seen = int(last.max()) + 1
        bins = seen + int(_REACH / _BIN)
        ended = np.bincount(last[finished].astype(int), minlength=bins)
        watched = _BIN * (_time_in_bins(last, bins) - _time_in_bins(first, bins))
        recent = slice(max(seen - _RECENT_BINS, 0), seen)
        # Rates rise with age at first, so the ages at which hardly any sample finishes say little of the tail.
        usual = _USUAL_RATE * (np.clip(_LONG / reached.max(), 1, 50) ** _THINNING if in_tokens else 1)
        measured = (ended[recent].sum() + _USUAL_WEIGHT) / (watched[recent].sum() + _USUAL_WEIGHT / usual)
        tail = max(measured, usual) * random.lognormal(0, _DOUBT, (guesses, 1))
        rates = random.gamma(ended + 0.5, size=(guesses, bins)) / (watched + 0.5 / tail)
        rates[:, seen:] = tail * (1 + random.uniform(0, 2 * _RISE, (guesses, 1)) * _BIN * np.arange(bins - seen))
        self._hazards = np.pad(np.cumsum(rates * _BIN, axis=1), ((0, 0), (1, 0)))
        # In some guesses a share of the samples never finishes, unless fewer than that share are still going.
        endless = -np.log(random.uniform(*_LOOP_SHARES, guesses))
        loops = in_tokens & (random.random(guesses) < _LOOP_CHANCE * min(reached.max() / _LOOP_AGE, 1) ** 2)
        self._endless = np.where(loops & (endless > self._hazards[:, seen - 1]), endless, np.inf)

    def draw(self, ages: np.ndarray) -> np.ndarray:
        """[guess, sample]: the whole length of samples that have reached these ages."""
        edges, places = np.arange(self._hazards.shape[1]), self._place(ages)
        luck = self._random.exponential(size=(len(self._hazards), len(ages)))
        luck += [np.interp(places, edges, hazards) for hazards in self._hazards]
        luck[luck > self._endless[:, None]] = np.inf
        ends = [np.interp(own, hazards, edges) for hazards, own in zip(self._hazards, luck, strict=True)]
        return self._floor * np.exp(_BIN * np.array(ends))

    def _place(self, ages: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(ages / self._floor, 1)) / _BIN


def _time_in_bins(places: np.ndarray, bins: int) -> np.ndarray:
    """How much of each bin lies below each place, summed over the places."""
    whole = places.astype(int)
    return len(places) - np.cumsum(np.bincount(whole, minlength=bins)) + np.bincount(whole, places - whole, bins)
