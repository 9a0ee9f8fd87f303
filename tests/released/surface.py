"""What a program can use of thinklab, as plain data: calls, arguments, attributes and flags."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re

import thinklab as tl
from thinklab import cli

DOCUMENTED = [
    *(f"ops.{name}" for name in tl.ops.__all__),
    "analysis.comparison.compare",
    "analysis.problems.problem_table",
    "analysis.problems.turned_wrong",
    "analysis.recommendation.Recommendation",
    "analysis.recommendation.recommend",
    "analysis.summary.format_summary",
    "analysis.summary.pareto_front",
    "analysis.summary.summarize",
    "analysis.votes.sample_more",
    *(f"errors.{name}" for name in ("BackendError", "InputError", "ThinklabError", "ThinklabWarning")),
    "server.running",
    "server.serve",
    "shipped.DEMO_MODEL",
    "views.charts.plot",
    "views.charts.save_chart",
    "views.report.write_report",
]
COMMANDS = ["sweep", "import-traces", "report", "serve", "audit", "doctor"]


def look_up(path):
    module, _, name = f"thinklab.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def parameters(call):
    """[name, kind] for each, and the default's repr where there is one."""
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in inspect.signature(call).parameters.values()
    ]


def describe(thing):
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)} if callable(thing) else {}
    if issubclass(thing, BaseException):
        return {"attributes": sorted(base.__name__ for base in thing.__mro__)}
    public = [name for name in dir(thing) if not name.startswith("_") or name == "__call__"]
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    methods = {name: parameters(method) for name in public if inspect.isfunction(method := getattr(thing, name))}
    return {"parameters": parameters(thing), "attributes": sorted({*public, *fields}), "methods": methods}


def flags(command):
    """From the help text, so that it holds whichever library parses the command line."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return sorted(set(re.findall(r"(?:^ +|, |\[)(--?[a-z][\w-]*)", printed.getvalue(), re.MULTILINE)))


def surface():
    return {
        "names": {path: describe(look_up(path)) for path in [*tl.__all__, *DOCUMENTED]},
        "flags": {command: flags(command) for command in COMMANDS},
    }
