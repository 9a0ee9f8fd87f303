"""The formats whose rows have a layout of their own. Any other row is read by the names of its columns."""

from collections.abc import Iterable
from typing import Any

from thinklab.logs.formats.base import Format, Row
from thinklab.logs.formats.evalscope import EVALSCOPE
from thinklab.logs.formats.inspect_ai import INSPECT
from thinklab.logs.formats.lighteval import FLAT_LIGHTEVAL, LIGHTEVAL
from thinklab.logs.formats.lm_eval import LM_EVAL
from thinklab.logs.formats.servers import OLLAMA, RESPONSES_API

FORMATS = (LM_EVAL, INSPECT, LIGHTEVAL, FLAT_LIGHTEVAL, EVALSCOPE, OLLAMA, RESPONSES_API)
NAMED_COLUMNS = Format("a table", lambda row: True, Row)


def format_of(rows: Iterable[dict[str, Any]]) -> Format:
    """The first row may be a failed request, which shows no format."""
    return next((each for row in rows for each in FORMATS if each.recognises(row)), NAMED_COLUMNS)
