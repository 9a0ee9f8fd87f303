"""The request for a choice on each server that can deploy it, and the same setting in words for any other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from thinklab.analysis.decisions.deployment import Deployment
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import in_series
from thinklab.core.cell import Cell
from thinklab.core.fields import Json
from thinklab.notes import Note, exact_json
from thinklab.remote.servers.registry import GENERIC, SERVERS


class Offer(NamedTuple):
    """How one server deploys a choice."""

    title: str
    requests: dict[Cell, Json]
    notes: tuple[Note, ...]  # what the requests alone do not reproduce

    @property
    def request(self) -> Json:
        """That of a choice of one cell."""
        [request] = self.requests.values()
        return request


def offer_fields(scores: Scores, cells: Sequence[Cell], deployment: Deployment, server: str | None) -> dict[str, Any]:
    """The `offers` and `in_general` of an `Advice`. A sweep through a server has named that one."""
    usual, model = deployment.server_name(cells[0]), scores.settings.model
    if usual is None:
        return {}
    deployments = {usual: deployment}
    is_named = server is not None or usual == model.backend or model.by_usage
    if not is_named:
        deployments |= {name: Deployment(scores, name) for name in SERVERS if name not in (usual, GENERIC.name)}

    titles, offers = {name: each.title for name, each in SERVERS.items()}, {}
    for name, each in deployments.items():
        requests = {cell: request for cell in cells if (request := each.request(cell)) is not None}
        # Most servers fix the injected sequence when they start.
        if len(requests) == len(cells) and len(set(filter(None, map(each.startup_sequence, cells)))) <= 1:
            notes = dict.fromkeys(note for cell in cells for note in each.notes(cell) if note.code != "server")
            offers[name] = Offer(titles.get(name, "the service"), requests, tuple(notes))
    if is_named:
        return {"offers": offers}

    in_general = [_setting(scores, cells, deployment)]
    if unable := [titles[name] for name in deployments if name not in offers]:
        text = f"{in_series(unable)} cannot do that as it was measured."
        in_general.append(Note("servers_unable", text, "Name a server to learn what it can deploy."))
    return {"offers": offers, "in_general": tuple(in_general)}


def _setting(scores: Scores, cells: Sequence[Cell], deployment: Deployment) -> Note:
    text = f"The setting is {scores.in_words(cells[0]) if len(cells) == 1 else 'a budget for each category'}"
    sampling = [f"{name} {value}" for name, value in scores.settings.sampling.items() if value is not None]
    text += f", sampled with {in_series(sampling)}." if sampling else "."
    if len(sequences := set(filter(None, map(deployment.injected, cells)))) == 1:
        text += f" Where the thinking is cut, the server writes {exact_json(sequences.pop())} to close it."
    return Note("setting", text)
