"""Times of day, which look like ratios: 2:15 is not 4:30."""

import re
from math import gcd

_TIME = re.compile(
    r"(?P<hour>[01]?\d|2[0-4])(?: ?: ?(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?)?"
    r" *\(?(?:(?P<half>[ap])\.? ?m\.?|(?P<whole>o'clock))?\)?",
    re.IGNORECASE,
)


def same_time(predicted: str, gold: str) -> bool | None:
    """Compare two answers as times. Return None if they may be ratios or other things."""
    one, other = _time(predicted), _time(gold)
    if one and other:
        if any(int(one[part] or 0) != int(other[part] or 0) for part in ("minute", "second")):
            return False
        if one["half"] and other["half"]:
            return _hour_of_day(one) == _hour_of_day(other)
        # 4 pm is 16, and also 4 where the half of the day goes without saying.
        return int(one["hour"]) == int(other["hour"]) or _hour_of_day(one) == _hour_of_day(other)
    # A gold that is a ratio is in its lowest terms, and has no leading zero.
    if other and other["minute"] and (other["minute"][0] == "0" or gcd(int(other["hour"]), int(other["minute"])) > 1):
        return False
    return None


def _time(text: str) -> re.Match[str] | None:
    found = _TIME.fullmatch(text)
    return found if found and (found["minute"] or found["half"] or found["whole"]) else None


def _hour_of_day(time: re.Match[str]) -> int:
    hour = int(time["hour"])
    return hour % 12 + 12 * (time["half"].lower() == "p") if time["half"] else hour
