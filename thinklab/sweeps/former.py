"""Refuses to add rows to a run of format version 1 whose prompts rest on a misread thinking format."""

from pathlib import Path

from thinklab.chat.former import corrections
from thinklab.chat.prompts import Chat
from thinklab.datasets.problems import Dataset
from thinklab.errors import InputError
from thinklab.runs.manifest import Manifest
from thinklab.sweeps.identity import FORMAT_READING
from thinklab.sweeps.plan import Plan


def refuse_misread_format(folder: Path, stored: Manifest, chat: Chat, data: Dataset, plan: Plan) -> None:
    if FORMAT_READING in stored.settings.json or stored.settings.model.by_usage:
        return
    has_off = not all(rule.thinks for rule in stored.rules.values())
    if found := corrections(chat, plan.messages(data[0]), plan.template_arguments, has_off=has_off):
        raise InputError(
            f"{folder} was made when thinklab read this model's thinking format wrongly: {'; '.join(found)}. It still "
            "opens, but new rows would not belong with its own. Give another out=",
            "out",
        )
