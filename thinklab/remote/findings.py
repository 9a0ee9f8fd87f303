"""What an audit found, as a small table."""

import html
from dataclasses import dataclass
from typing import NamedTuple

_HEADINGS = ("Field", "Verdict", "Budget 0", "Matches the rules")


class Finding(NamedTuple):
    """How the server treats one request field."""

    field: str
    verdict: str  # enforced (or applied), ignored, overshoots by n, inconclusive, and so on
    budget_zero: str = ""
    rules: tuple[str, ...] = ()  # those that cut where the server did, in every probe
    detail: str = ""
    overshoot: int = 0  # the most tokens past the budget, in a probe that was cut
    probes: tuple[tuple[int, int], ...] = ()  # each budget, and the tokens that were kept under it


@dataclass(frozen=True)
class Audit:
    """The findings for a server, by field: `audit["reasoning_max_tokens"].verdict`."""

    subject: str
    findings: tuple[Finding, ...]

    def __getitem__(self, field: str) -> Finding:
        return {finding.field: finding for finding in self.findings}[field]

    def __repr__(self) -> str:
        rows = [_HEADINGS, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n\n".join(filter(None, (self.subject, "\n".join(lines), "\n".join(self._notes()))))

    def _repr_html_(self) -> str:
        def row(tag: str, texts: tuple[str, ...]) -> str:
            cells = "".join(
                f'<{tag} style="text-align:left;padding-right:1.5em">{html.escape(text)}</{tag}>' for text in texts
            )
            return f"<tr>{cells}</tr>"

        body = "".join(row("td", texts) for texts in self._rows())
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in self._notes())
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self.subject)}</p><table>'
            f"<thead>{row('th', _HEADINGS)}</thead><tbody>{body}</tbody></table><ul>{notes}</ul></div>"
        )

    def _rows(self) -> list[tuple[str, ...]]:
        return [(f.field, f.verdict, f.budget_zero or "-", ", ".join(f.rules) or "-") for f in self.findings]

    def _notes(self) -> list[str]:
        fields: dict[str, list[str]] = {}
        for finding in self.findings:
            if finding.detail:
                fields.setdefault(finding.detail, []).append(finding.field)
        return [f"{', '.join(names)}: {detail}" for detail, names in fields.items()]
