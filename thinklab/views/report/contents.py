"""Builds the `Document` of a report: its findings, charts and tables, and then its terms and settings."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from thinklab.analysis.cells import common_titles
from thinklab.analysis.comparison import compare
from thinklab.analysis.decisions.advice import Proposal
from thinklab.analysis.scores import Scores
from thinklab.analysis.study import StudyRuns
from thinklab.analysis.summary import summary_table
from thinklab.analysis.text import capitalised, counted, in_points
from thinklab.analysis.verdicts import Verdict, between_rules, between_runs
from thinklab.errors import InputError
from thinklab.notes import collected, exact_json
from thinklab.views.columns import MOST_CATEGORIES
from thinklab.views.markup import Paragraph, names_by_text, one_line
from thinklab.views.report.document import (
    Document,
    Figure,
    Finding,
    Requests,
    Section,
    ServerPart,
    SettingList,
    TableBlock,
    Terms,
    Verbatim,
)
from thinklab.views.report.inputs import Report, ReportedRun
from thinklab.views.tables import DAGGER, NOTHING, STAR, categories, comparison_table, run_table, study_table

_MOST_CURVES = 40


def build_document(report: Report) -> Document:
    opening, later = findings(report)
    if report.study:
        tables = [_study_table(report)]
        caveats = [caveat.text for caveat in report.summary.attrs["caveats"]]
    else:
        tables = [table for run in report.runs for table in _run_tables(run, report)]
        tables += [_comparison(report.runs[0], run) for run in report.runs[1:]]
        caveats = [report.prefix(run) + caveat.text for run in report.runs for caveat in run.scores.caveats]
    charts = figures(report)
    deploy = Section("deploy", "To deploy it", [block for run in report.runs for block in _requests(run, report)])
    sections = [
        Section("finding", "Finding", [*opening, *charts[:1]]),
        *([] if report.study else [deploy]),  # A study is for a paper, and has requests for each of many runs.
        Section("comparisons", "Comparisons", later),
        Section("charts", "More charts", charts[1:]),
        Section("cells", "Every cell", tables),
        *([Section("runs", "Each run", _advice(report)), deploy] if report.study else []),
        Section("terms", "Terms", [_terms(report)]),
        Section("settings", "Settings", _settings(report)),
    ]
    traces = {run.name if report.several else "": run for run in report.runs if run.best}
    return Document(report.title, [section for section in sections if section.blocks], caveats, traces)


# Findings


def findings(report: Report) -> tuple[list[Finding], list[Finding]]:
    """The answer, and the comparisons that can wait until after the chart. Of rivals, the answer is which is better."""
    rivals, rules = _verdicts(report)
    later = [replace(finding, headline="More on the comparison", evidence=finding.evidence[1:]) for finding in rivals]
    opening = [replace(finding, evidence=finding.evidence[:1]) for finding in rivals]
    if report.study:
        caveats = [Paragraph(caveat.text) for caveat in report.summary.attrs["caveats"]]  # Each run's has the remedies.
        facts = f"{', '.join(report.study.models)} on {', '.join(report.study.datasets)}"
        opening = [replace(opening[0] if opening else _savings(report), facts=facts, caveats=caveats)]
    else:
        opening += _advice(report)
    return opening, [finding for finding in (*later, *rules) if finding.evidence]


def _advice(report: Report) -> list[Finding]:
    return [run_finding(run, run.name if report.several or report.study else "") for run in report.runs]


def run_finding(run: ReportedRun, name: str) -> Finding:
    advice, caveats = run.advice, list(map(Paragraph.of, run.scores.caveats))
    if advice is None:
        return Finding("No samples yet", name, _facts(run.scores), caveats=caveats)
    evidence = list(map(Paragraph.of, advice.evidence))
    lead = advice.lead or advice.finding
    return Finding(advice.headline, name, _facts(run.scores), advice.certified, lead, evidence, caveats)


def _requests(run: ReportedRun, report: Report) -> list[Requests]:
    if run.advice is None or not (run.advice.general_notes or run.advice.offers):
        return []
    servers = [
        ServerPart(
            title,
            [Verbatim(label, exact_json(request, indent=2)) for label, request in requests.items()],
            list(map(Paragraph.of, notes)),
        )
        for title, requests, notes in run.advice.instructions
    ]
    return [Requests(run.name if report.several else "", list(map(Paragraph.of, run.advice.general_notes)), servers)]


def _facts(scores: Scores) -> str:
    facts = [f"Model {scores.settings.model.name}", f"dataset {scores.settings.dataset.name}"]
    begun, problems = len(np.unique(scores.problem[scores.counted])), counted(len(scores.problems), "problem")
    facts.append(problems if begun == len(scores.problems) else f"{begun:,} of {problems}")
    if scores.cells:
        least, most = int(scores.unit_samples.min()), int(scores.unit_samples.max())
        samples = f"{counted(most, 'sample')} each"
        facts += [samples if least == most else f"{least:,} to {samples}", counted(len(scores.cells), "cell")]
    if len(scores.labels) == 1:
        facts.append(scores.titles[scores.labels[0]])
    return " · ".join(facts)


def verdicts(report: Report) -> list[Finding]:
    rivals, rules = _verdicts(report)
    return [*rivals, *rules] or ([_savings(report)] if report.study else [])


def _verdicts(report: Report) -> tuple[list[Finding], list[Finding]]:
    """Which run or model is better, and which of each one's rules."""
    study = report.study
    if study:
        rivals = {model: study.scores_of(model) for model in study.models}
    else:
        rivals = {run.name: {"": run.scores} for run in report.runs}
    independent, of_rivals, of_rules = not (study and study.overlaps), [], []
    if len(rivals) > 1:
        of_rivals.append(_finding(between_runs(rivals, independent=independent, noun="models" if study else "runs")))
    for name, datasets in rivals.items():
        if verdict := between_rules(datasets, independent=independent):
            headline = f"{name}: {verdict.headline}" if len(rivals) > 1 else verdict.headline
            scope = f" (on {'the average of ' if len(datasets) > 1 else ''}{', '.join(datasets)})" if study else ""
            of_rules.append(_finding(verdict._replace(headline=headline + scope)))
    return of_rivals, of_rules


def _finding(verdict: Verdict) -> Finding:
    return Finding(verdict.headline, certain=verdict.decided, evidence=list(map(Paragraph.of, verdict.lines)))


def _savings(report: Report) -> Finding:
    advice = {dataset: run.advice for (_, dataset), run in report.by_key.items()}
    return _finding(savings(advice, report.tolerance))


def savings(advice: Mapping[str, Proposal | None], tolerance: float) -> Verdict:
    """The answer of a study with one model, from its advice on each dataset."""
    given = {dataset: best for dataset, best in advice.items() if best}
    certified, loss = sum(best.certified for best in given.values()), in_points(tolerance)
    headline = f"On {certified} of {counted(len(advice), 'dataset')}, a saving is shown to lose at most {loss}"
    lines = [f"{dataset}: {best.headline}. {best.lead} {best.evidence[0]}" for dataset, best in given.items()]
    return Verdict(headline, lines, certified > 0)


# Tables


def _run_tables(run: ReportedRun, report: Report) -> list[TableBlock]:
    """The summary, and with `by` that of each category."""
    heading, price = f"Run {run.name}" if report.several else "", run.options.price
    if not run.scores.cells:
        return [TableBlock(heading, None, "There is no table yet.")]
    tables = [TableBlock(heading, run_table(run.summary, run.marks(run.scores), run.scores.titles, price))]
    if run.split.by:
        table = run_table(summary_table(run.split), run.marks(run.split), run.scores.titles, price)
        tables.append(TableBlock(f"{report.prefix(run)}By {' and '.join(run.split.by)}", table))
    return tables


def _comparison(first: ReportedRun, second: ReportedRun) -> TableBlock:
    heading = f"Run {second.name} against {first.name}"
    try:
        with collected():  # Its warnings are the runs' caveats and settings, which the report shows anyway.
            comparison = compare(first.scores, second.scores)
    except InputError as error:
        return TableBlock(heading, None, str(error))
    sentences = [f"Paired on {counted(int(comparison['problems'].max()), 'common problem')}."]
    if comparison.attrs["settings"]:
        sentences.append(f"Their settings differ: {', '.join(comparison.attrs['settings'])}.")
    sentences.append("Each interval stands alone, so among many rows one may exclude zero by chance.")
    if first.scores.metric.needs_references:
        sentences.append(f"The answers of both runs are compared with the references of {first.name}.")
    table = comparison_table(comparison, first.scores.off_labels, first.scores.titles, first.name, second.name)
    return TableBlock(heading, table, " ".join(sentences))


def _study_table(report: Report) -> TableBlock:
    assert report.study
    if report.summary.empty:
        return TableBlock("", None, "No samples yet.")
    text = (
        f"{report.study.metric.title} in percent. Any columns after an average are averages too. {STAR} is certified "
        f"to lose at most {in_points(report.tolerance)} on its dataset, and {DAGGER} is only a best estimate."
    )
    return TableBlock("", study_table(report.study, report.summary, report.marks, report.options.price), text)


# Charts. One that would say nothing of the runs is left out.


def figures(report: Report) -> list[Figure]:
    """The main chart first. The runs' curves share their axes, unless they are too many or measure different things."""
    scored, by = [run for run in report.runs if run.scores.scored.any()], report.options.by
    if not scored:
        return []
    if any(len(set(categories(run.split.keys, run.split.by))) > MOST_CATEGORIES for run in scored):
        by = None
    if report.study:
        return [study_figure(report.study, by)]

    # A chart marks the report's own recommendation, unless that is a mix.
    marking: dict[str, Any] = {"tolerance": None if report.options.by else report.tolerance}
    marking |= {"server": report.options.server, "price": report.options.price}
    curves = sum(len(run.scores.labels) for run in scored)
    together = len({run.scores.metric for run in scored}) == 1 and curves <= _MOST_CURVES
    charts = []
    for group in [scored] if together else [[run] for run in scored if len(run.scores.labels) <= _MOST_CURVES]:
        runs, first = {run.name: run.scores for run in group}, group[0]
        stem, start = ("", "") if together else (f"run{report.runs.index(first) + 1}-", report.prefix(first))
        if len({run.scores.settings.dataset.hash for run in group}) > 1:
            start = "On problems that differ between runs: "
        heading = f"{start}{first.scores.metric.title} against tokens used"
        charts.append(Figure(f"{stem}tokens", heading, runs, "tokens", marking))
        if any(len(run.scores.cells) > 1 for run in group):
            charts.append(Figure(f"{stem}difference", f"{start}What each budget loses", runs, "difference", marking))
    for run in scored:
        stem = f"run{report.runs.index(run) + 1}-" if report.several else ""
        for name, heading, kind, options in _charts_of(run, marking, by, brief=report.several):
            charts.append(Figure(stem + name, report.prefix(run) + heading, run.scores, kind, options))
    return charts


def study_figure(study: StudyRuns, by: Any = None) -> Figure:
    return Figure("study", f"{study.metric.title} against tokens used", study, "tokens", {"by": by}, panels=True)


def _charts_of(
    run: ReportedRun, marking: dict[str, Any], by: Any, *, brief: bool
) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    """The name, heading, kind and options of each chart that shows one run, at the rule of its recommendation."""
    scores, best, metric = run.scores, run.best, run.scores.metric
    assert best is not None
    rule = best.rule if scores.rule(best.rule).thinks else best.baseline.rule
    cells = [cell for cell in scores.cells if cell.rule == rule]
    several_budgets = len({(cell.thinking_budget, cell.setting) for cell in cells}) > 1

    if several_budgets and len({cell.response_budget for cell in cells}) > 1:
        yield "heatmap", "Thinking against response budget", "heatmap", {"rule": rule, **marking}
    yield "outcomes", "How the outputs ended", "outcomes", {"rule": rule}
    if by:
        yield "by", f"{metric.title} by {' and '.join(run.split.by)}", "budget", {"rule": rule, "by": by}
    if brief:
        return
    yield "lengths", metric.worded("Lengths of {right} and {wrong} outputs"), "lengths", {}
    if not several_budgets:
        return
    for number, column in enumerate(run.charted_columns, 1):
        yield f"by{number}", f"{metric.title} by {column}", "budget", {"rule": rule, "by": column}
    yield "problems", "The thinking that each problem needs", "problems", {"rule": rule}
    if scores.unit_samples.min() > 2 and run.summary["majority_vote"].notna().any():  # A vote of two gains nothing.
        yield "votes", "Think longer, or sample more?", "votes", {"rule": rule}


# For look-up


def _terms(report: Report) -> Terms:
    """The words that are thinklab's own, and what each rule does."""
    tolerance = in_points(report.tolerance)
    meanings = {
        "Thinking": "what the model writes before its response. A thinking budget limits it, in tokens",
        "Rule": "a way to make the model think less, such as one server's way of enforcing a budget",
        "Cell": "one choice that was measured: a rule with its budgets or its setting",
        "Baseline": "the cell with the most room to think, against which the others are measured",
        "Certified": f"shown, at 95% confidence, to lose at most {tolerance} against the baseline",
    }
    titles = common_titles(run.scores for run in report.runs)
    for label, rule in {label: rule for run in report.runs for label, rule in run.run.rules.items()}.items():
        title = titles.get(label, rule.title)
        term = f"{title} (a rule)" if capitalised(title) in meanings else capitalised(title)
        meanings[term] = rule.summary + ("" if title == label else f". In code it is the rule {label}")
        # One label may stand for the bare marker in one run, and for the model's own closing in another.
        runs = [run for run in report.runs if label in run.run.rules]
        texts = _names_by_value({run.name: run.scores.injected.get(label, "") for run in runs})
        shown = [one_line(exact_json(text), 200) + (names and f" in {names}") for text, names in texts.items() if text]
        if shown:
            meanings[f"{term} injects"] = "; ".join(shown)
    return Terms(meanings)


def _settings(report: Report) -> list[SettingList]:
    """Where there are several runs, what differs between them comes first."""
    by_run = {run.name: dict(_flattened(_recorded(run))) for run in report.runs}
    differing: dict[str, list[Verbatim]] = {}
    common: dict[str, list[Verbatim]] = {}
    for setting in dict.fromkeys(setting for values in by_run.values() for setting in values):
        texts = _names_by_value({name: values.get(setting, NOTHING) for name, values in by_run.items()})
        (differing if len(texts) > 1 else common)[setting] = [Verbatim.of(names, text) for text, names in texts.items()]
    if not differing:
        return [SettingList("", common)]
    return [SettingList("Settings that differ", differing), SettingList("Settings in common", common)]


def _names_by_value(values: dict[str, str]) -> dict[str, str]:
    """From each run's value to each value's runs, as in {"0": "a, b", "1": "c"}. A value that all have needs none."""
    names = names_by_text(values.items())
    return {value: ", ".join(runs) if len(names) > 1 else "" for value, runs in names.items()}


def _recorded(reported: ReportedRun) -> dict[str, Any]:
    run, rules = reported.run, []
    for label, rule in run.rules.items():
        fields = {name: value for name, value in rule.to_json().items() if name != "label"}
        rules.append(label if fields == {"kind": label} else f"{label} = {exact_json(fields)}")
    return {
        **dict.fromkeys(["model", "dataset", "sampling"]),  # so that these come first
        **run.settings,
        "folder": None if reported.name.startswith(one_line(run.name)) else run.name,
        "note": None,  # It is among the caveats.
        "rules": "\n".join(rules),
        "injected": reported.scores.injected,
        "tokens generated": f"{run.cost.generated_tokens:,}",
        "tokens of a run per cell": f"{run.cost.per_cell_tokens:,}",
    }


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Under dotted names, and without those that are None."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value if isinstance(value, str) else exact_json(value)
