"""The subcommands. Each function declares one's flags, and returns the action that carries it out.

Only the actions import the rest of thinklab, so that `--help` is instant.
"""

import inspect
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from typing import Any

import thinklab as tl
from thinklab.cli import flags
from thinklab.cli.flags import Flags
from thinklab.errors import InputError

Action = Callable[[Namespace], int | None]  # which may give an exit code


def _sweep(parser: ArgumentParser) -> Action:
    """Measure accuracy over thinking and response budgets."""
    parser.add_argument("--model", required=True, help='"demo", a folder, a hub id or a server\'s URL.')
    sources = '"demo", a benchmark, a hub id, a file, an imported run, or an Inspect task as inspect:PACKAGE/TASK.'
    parser.add_argument("--data", required=True, help=sources)
    inject = "Also try each rule with this sequence injected at the budget. It may be repeated."
    parser.add_argument("--inject", action="append", type=flags.marker, metavar="'TEXT\\n'", help=inject)
    parser.add_argument(
        "--inject-ids",
        action="append",
        type=flags.token_ids,
        dest="inject",
        metavar="198,703",
        help="The same as token ids.",
    )
    sweep = Flags(parser, "the sweep", "sweep")
    problems = Flags(parser, "the problems", "load_dataset", renamed={"seed": "data_seed"})
    local = Flags(parser, "the model", "load_model", without=["tokenizer"])
    remote = _server_flags(parser, *local.keywords)

    def open_data(arguments: Namespace) -> Any:
        from thinklab.runs.manifest import is_run_folder

        if not is_run_folder(arguments.data):
            return tl.load_dataset(arguments.data, **problems.given(arguments))
        problems.refuse(arguments, "does not apply when --data is a run of logged traces")
        return tl.load_run(arguments.data)

    def open_model(arguments: Namespace) -> Any:
        if arguments.model.startswith(("http://", "https://")):
            shared = inspect.signature(tl.connect).parameters
            local.refuse(arguments, "applies only when --model is a local model", but=shared)
            return tl.connect(arguments.model, **remote.given(arguments), **local.given(arguments))
        remote.refuse(arguments, "applies only when --model is a server's URL", but=["tokenizer"])
        recipe = {"source": arguments.model, **local.given(arguments), **remote.given(arguments)}
        return tl.load_model(**recipe) if arguments.workers is None else recipe  # the workers need the GPUs

    def action(arguments: Namespace) -> None:
        from thinklab.rules.grid import Grid

        options = sweep.given(arguments)
        # A slip in the grid should not have to wait for a model to load.
        grid = Grid.checked(
            options.get("rules", "operator"), arguments.thinking, arguments.response, options.get("samples", 1)
        )
        if arguments.inject:
            options["rules"] = _with_sequences(grid.rules, arguments.inject)
        data, model = open_data(arguments), open_model(arguments)
        if not isinstance(model, dict):
            print(repr(model), file=sys.stderr)
        print(repr(data), file=sys.stderr)
        run = tl.sweep(model, data, **options)
        if not isinstance(run, tl.Run):
            print(run)
            return
        advice = run.recommend()
        print(f"{advice.answer_text}\n")
        _print_figures(run, said=advice.caveats)
        print(f"\n{advice.deployment_text}".rstrip(), end="\n\n")
        print("Generated {:,} tokens; a run for each cell would have taken {:,}.".format(*run.cost))
        if isinstance(model, tl.Model) and model.acceptance_rate is not None:
            print(f"Speculation: {model.acceptance_rate:.0%} of the drafted tokens were accepted.")
        print(f"Run: {run.path}")

    return action


def _import_traces(parser: ArgumentParser) -> Action:
    """Make a run of logged outputs, with no model."""
    parser.add_argument("logs", nargs="+", metavar="FILE", help="Named columns, OpenAI responses or lm-eval samples.")
    parser.add_argument("--tokenizer", required=True, help='"demo", a folder or a hub id. No weights are needed.')
    log = Flags(parser, "the log", "import_traces")

    def action(arguments: Namespace) -> None:
        run = tl.import_traces(arguments.logs, tokenizer=arguments.tokenizer, **log.given(arguments))
        _print_figures(run)
        logged = run.samples[run.samples["thinking_budget"].isna() & run.samples["response_budget"].isna()]
        if len(places := logged["answer_first_at"].dropna()):
            share = (places / logged["thinking_tokens"]).median()
            print(
                f"\nThe thinking mentions the final answer in {len(places):,} of {len(logged):,} outputs, first at a "
                f"median of {places.median():,.0f} tokens ({share:.0%} of the thinking)."
            )
        print("A plain cut leaves no response. To measure a server's budget, give this run to `thinklab sweep --data`.")
        print(f"Run: {run.path}")

    return action


def _report(parser: ArgumentParser) -> Action:
    """Write a report of one run or several."""
    parser.add_argument("runs", nargs="+", metavar="DIR", help="A run folder.")
    parser.add_argument("--out", "-o", help=".html, .md, .pdf, .tex, .csv or .parquet. The default is DIR/report.html.")
    study = "Treat the runs as models on datasets: one table with their average, and one figure."
    parser.add_argument("--study", action="store_true", help=study)
    report = Flags(parser, "the report", "write_report")

    def action(arguments: Namespace) -> None:
        from thinklab.views.report import write_report

        runs = [tl.load_run(folder) for folder in arguments.runs]
        name = "study.html" if arguments.study else "report.html" if len(runs) == 1 else "comparison.html"
        path = arguments.out or runs[0].path / name
        print(write_report(tl.Study(runs) if arguments.study else runs, path, **report.given(arguments)))

    return action


def _compare(parser: ArgumentParser) -> Action:
    """Show how two runs differ in accuracy and tokens, on their common problems."""
    parser.add_argument("a", metavar="A", help="A run folder.")
    parser.add_argument("b", metavar="B", help="The other.")
    options = Flags(parser, "the comparison", "compare")

    def action(arguments: Namespace) -> None:
        from thinklab.analysis.cells import common_titles
        from thinklab.analysis.scores import Scores
        from thinklab.analysis.text import format_comparison

        runs = tl.load_run(arguments.a), tl.load_run(arguments.b)
        print(format_comparison(tl.compare(*runs, **options.given(arguments)), common_titles(map(Scores.of, runs))))

    return action


def _check(parser: ArgumentParser) -> Action:
    """Check a new run against a base run. Exits with 0 on a pass, 3 on a regression and 4 on too little data."""
    parser.add_argument("base", metavar="BASE", help="The folder of the run to compare with.")
    parser.add_argument("new", metavar="NEW", help="The folder of the run to check.")
    limits = Flags(parser, "the check", "check")

    def action(arguments: Namespace) -> int:
        verdict = tl.check(tl.load_run(arguments.base), tl.load_run(arguments.new), **limits.given(arguments))
        print(verdict)
        return verdict.exit_code

    return action


def _serve(parser: ArgumentParser) -> Action:
    """Serve a model through an OpenAI-compatible API. The API key may also be in THINKLAB_API_KEY."""
    parser.add_argument("--model", required=True, help='"demo", a folder or a hub id.')
    always_on = "Accepted as in FastDeploy. This processor is always on."
    parser.add_argument("--logits-processors", nargs="+", choices=["ThinkingBudgetLogitsProcessor"], help=always_on)
    server, model = Flags(parser, "the server", "serve"), Flags(parser, "the model", "load_model")

    def action(arguments: Namespace) -> None:
        from thinklab.server import serve

        options = server.given(arguments)
        options["api_key"] = arguments.api_key or os.environ.get("THINKLAB_API_KEY")
        serve(lambda: tl.load_model(arguments.model, **model.given(arguments)), **options)

    return action


def _audit(parser: ArgumentParser) -> Action:
    """Check that a server keeps its thinking budget."""
    parser.add_argument("url", metavar="URL", help="The server's address.")
    parser.add_argument("--sampling", action="store_true", help="Also check min_p and the penalties.")
    server = _server_flags(parser)
    return lambda arguments: print(tl.audit(arguments.url, sampling=arguments.sampling, **server.given(arguments)))


def _doctor(parser: ArgumentParser) -> Action:
    """Show what is installed and which back end would run."""

    def action(arguments: Namespace) -> None:
        from thinklab.cli.doctor import diagnose

        print(diagnose())

    return action


def _server_flags(parser: ArgumentParser, *without: str) -> Flags:
    """The key comes from the environment alone, since a flag would show in the list of processes."""
    title = "a server (its key is read from THINKLAB_API_KEY)"
    return Flags(parser, title, "connect", without=["api_key", *without], renamed={"model": "served_model"})


def _with_sequences(given: Sequence["tl.Rule"], sequences: list[Any]) -> list["tl.Rule"]:
    """The rules, and after them each one that injects something again with each of `sequences`."""
    added = [rule.injecting(one) for rule in given if "inject" in rule.options for one in sequences]
    if not added:
        raise InputError(f"--inject needs a rule whose sequence can be set, such as operator, not {given[0].kind}")
    return [*given, *(rule for rule in dict.fromkeys(added) if rule not in given)]


def _print_figures(run: "tl.Run", said: Sequence[str] = ()) -> None:
    """Saves the chart, and prints its path and the table, without the caveats that are `said` already."""
    from thinklab.analysis.scores import Scores
    from thinklab.analysis.summary import summary_table
    from thinklab.analysis.text import format_summary
    from thinklab.views.charts import save_chart

    scores = Scores.of(run)
    summary = summary_table(scores, votes=False)
    summary.attrs["caveats"] = [caveat for caveat in scores.caveats if caveat not in said]
    save_chart(scores, chart := run.path / f"{run.recorded.metric}.png")
    print(f"Chart: {chart}\n{format_summary(summary, titles=scores.titles)}")


COMMANDS = {
    "sweep": _sweep,
    "import-traces": _import_traces,
    "report": _report,
    "compare": _compare,
    "check": _check,
    "serve": _serve,
    "audit": _audit,
    "doctor": _doctor,
}
