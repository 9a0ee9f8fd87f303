"""The `thinklab` command."""

import argparse
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import thinklab as tl
from thinklab.errors import InputError, ThinklabError

Parser = argparse.ArgumentParser
Flags = dict[str, tuple[Callable[[str], Any], str]]


def _budgets(text: str) -> list[int | None]:
    try:
        return [None if part.strip().lower() in ("none", "unlimited") else int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of whole numbers or none, such as 0,16,none"
        ) from None


def _ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of token ids, such as 198,151668") from None


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None


def _rules(text: str) -> list[Any]:
    return _json(text) if text.lstrip().startswith(("[", "{")) else [name.strip() for name in text.split(",")]


def _marker(text: str) -> str:
    """A shell makes a line break hard to type, so `\\n` stands for one."""
    return text.replace("\\n", "\n")


def _with_sequences(rules: Any, sequences: list[Any]) -> list[Any]:
    """`rules`, and after them each one that injects something again with each of `sequences`."""
    from thinklab.sweeps.plan import Grid

    given = Grid.checked(rules, None, None, 1).rules
    added = [rule.injecting(one) for rule in given if "inject" in rule.mechanism.options for one in sequences]
    if not added:
        raise InputError(f"--inject needs a rule whose sequence can be set, such as operator, not {given[0].kind}")
    return [*given, *(rule for rule in dict.fromkeys(added) if rule not in given)]


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


# Each flag is the keyword of the same name; one that is not given keeps the function's default.
MODEL_FLAGS: Flags = {
    "backend": (str, "auto, cuda, paddle or int8 (the fast CPU path; auto never quantises)"),
    "device": (str, "cpu, gpu or gpu:N"),
    "revision": (str, "a branch, tag or commit on the hub"),
    "chat_template": (str, "Jinja source, in place of the model's own"),
    "think_start": (_marker, "the opening marker"),
    "think_end": (_marker, "the closing marker; \\n is a line break"),
    "think_truncate_prompt": (_marker, "the text injected at the budget (default: the closing marker)"),
    "think_truncate_prompt_ids": (_ids, "the same as token ids"),
    "speculative_tokens": (int, "n-gram drafts for each step"),
    "max_model_len": (int, "the context, if less than the model's"),
    "max_num_seqs": (int, "requests in a batch"),
    "max_batched_tokens": (int, "tokens in a step"),
    "kv_cache_tokens": (int, "the size of the KV cache"),
    "gpu_memory_fraction": (float, "the most of the GPU's memory to take"),
}
_CHAT_OPTIONS = [name for name in MODEL_FLAGS if name.startswith(("think_", "revision", "chat_template"))]
CONNECT_FLAGS: Flags = {
    "tokenizer": (str, "the served model's tokenizer: demo, a folder or a hub id"),
    "served_model": (str, "the model's name on the server, if it has several"),
    "server": (str, "thinklab, fastdeploy, vllm, sglang, llamacpp or openai (default: found out)"),
    "concurrency": (int, "requests at a time"),
    "retries": (int, "further tries of a failed request"),
    "chat_only": (_json, "true leaves the budgets to the server's chat route, false never does (default: found out)"),
    "timeout": (float, "seconds that a request may take"),
}
DATA_FLAGS: Flags = {
    "limit": (int, "take a seeded sample of this many problems"),
    "kind": (str, "math, choice or exact"),
    "question": (_column, "the column of the questions"),
    "answer": (_column, "the column of the answers"),
    "id": (_column, "the column of the ids"),
    "split": (str, "the split of a hub dataset"),
    "config": (str, "the configuration of a hub dataset"),
    "sheet": (str, "the sheet of a workbook"),
    "encoding": (str, "the file's encoding, where it is ambiguous"),
    "header": (_json, "true or false: whether the file has a header row, where it is ambiguous"),
}
SWEEP_FLAGS: Flags = {
    "thinking": (_budgets, "thinking budgets, such as 0,16,none (default: 0, doublings, none)"),
    "response": (_budgets, "response budgets, such as 8,none (default: none)"),
    "rules": (_rules, 'names such as operator,off, or JSON such as [{"kind": "processor", "stop_sentence": "So,"}]'),
    "samples": (int, "samples of each problem (default: 1, or all that are logged)"),
    "seed": (int, "the run's seed (default: 0)"),
    "out": (str, "the run folder (default: one under results/, named after the settings)"),
    "temperature": (float, "0 is greedy (default: the model's own)"),
    "top_p": (float, "default: the model's own"),
    "top_k": (int, "default: the model's own"),
    "max_tokens": (int, "default: 32768, or the context left"),
    "system": (str, "a system message"),
    "prompt": (str, "a text in which {question} is replaced"),
    "chat_template_kwargs": (_json, "arguments of the chat template, as JSON"),
    "grader": (str, "math, choice or exact (default: each problem's kind)"),
    "workers": (int, "generate on this many Ray workers, each with a GPU if there are any (see RAY_ADDRESS)"),
}
IMPORT_FLAGS: Flags = {
    "thinking": (_budgets, "where to cut, such as 256,1024; none is always added (default: 0 and doublings)"),
    "response": (_budgets, "response budgets; none is always added (default: doublings)"),
    "model": (str, "the one model to take, where the log has several"),
    "data": (str, "the problems, where the log lacks golds or questions: a benchmark's name, a hub id or a file"),
    "max_tokens": (int, "the limit that the outputs were generated under, where the log has no finish reasons"),
    **{name: SWEEP_FLAGS[name] for name in ("out", "grader")},
    **{name: DATA_FLAGS[name] for name in ("kind", "encoding")},
    **{name: (str, f"the column of the {name}s") for name in ("question", "answer", "id", "output")},
    "reasoning": (str, "the column of the thinking, where it is apart from the reply"),
    **{name: MODEL_FLAGS[name] for name in ("revision", "think_start", "think_end")},
}
REPORT_FLAGS: Flags = {
    "tolerance": (float, "the accuracy that the recommended budget may lose (default: 0.02)"),
    "price": (float, "the cost of a million generated tokens"),
    "table": (str, "summary or samples: what a .csv or .parquet holds (default: summary)"),
    "title": (str, "the report's title"),
}
SERVE_FLAGS: Flags = {
    "host": (str, "default: 127.0.0.1; any other than loopback demands an API key"),
    "port": (int, "default: 8180"),
    "served_model_name": (str, "the name that clients ask for (default: the model's)"),
    "api_key": (str, "default: the environment's THINKLAB_API_KEY"),
}
_AUDIT_FLAGS = {name: MODEL_FLAGS[name] for name in _CHAT_OPTIONS}


def _add_flags(parser: Parser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, (kind, text) in flags.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, help=text, metavar=name.split("_")[-1].upper())


def _given(arguments: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    return {name: value for name in flags if (value := getattr(arguments, name)) is not None}


def _connect(url: str, options: dict[str, Any]) -> Any:
    """The key comes from the environment alone, since a flag would show in the list of processes."""
    return tl.connect(url, model=options.pop("served_model", None), **options)


def _open_model(arguments: argparse.Namespace) -> Any:
    local, remote = _given(arguments, MODEL_FLAGS), _given(arguments, CONNECT_FLAGS)
    is_url = arguments.model.startswith(("http://", "https://"))
    if unused := [name for name in local if name not in _CHAT_OPTIONS] if is_url else list(remote):
        whose = "a local model" if is_url else "a server's URL"
        raise InputError(f"--{unused[0].replace('_', '-')} applies only when --model is {whose}")
    if is_url:
        return _connect(arguments.model, remote | local)
    recipe = {"source": arguments.model, **local}
    return tl.load_model(**recipe) if arguments.workers is None else recipe  # the workers need the GPUs


def _open_data(arguments: argparse.Namespace) -> Any:
    from thinklab.runs.manifest import is_run_folder

    options = _given(arguments, DATA_FLAGS)
    if not is_run_folder(arguments.data):
        return tl.load_dataset(arguments.data, **options)
    if options:
        raise InputError(f"--{next(iter(options))} does not apply when --data is a run of logged traces")
    return tl.load_run(arguments.data)


def _sweep(arguments: argparse.Namespace) -> None:
    from thinklab.sweeps.plan import Grid

    options = _given(arguments, SWEEP_FLAGS)
    if arguments.inject:
        options["rules"] = _with_sequences(options.get("rules", "operator"), arguments.inject)
    # A slip in the grid should not have to wait for a model to load.
    Grid.checked(options.get("rules", "operator"), arguments.thinking, arguments.response, options.get("samples", 1))
    data = _open_data(arguments)
    model = _open_model(arguments)
    print(*(repr(each) for each in (model, data) if not isinstance(each, dict)), sep="\n", file=sys.stderr)
    run = tl.sweep(model, data, **options, progress=arguments.progress, dry_run=arguments.dry_run)
    if not isinstance(run, tl.Run):
        print(run)
        return
    _print_summary(run)
    print(f"\n{run.recommend()}\n")
    generated, per_cell = run.cost
    print(f"Generated {generated:,} tokens; a run for each cell would have taken {per_cell:,}.")
    if (rate := getattr(model, "acceptance_rate", None)) is not None:
        print(f"Speculation: {rate:.0%} of the drafted tokens were accepted.")
    _save_chart(run)


def _import_traces(arguments: argparse.Namespace) -> None:
    options = _given(arguments, IMPORT_FLAGS)
    run = tl.import_traces(arguments.logs, tokenizer=arguments.tokenizer, **options, progress=arguments.progress)
    _print_summary(run)
    logged = run.samples[run.samples["thinking_budget"].isna() & run.samples["response_budget"].isna()]
    if len(places := logged["answer_first_at"].dropna()):
        share = (places / logged["thinking_tokens"]).median()
        print(
            f"\nThe thinking mentions the final answer in {len(places):,} of {len(logged):,} outputs, first at a "
            f"median of {places.median():,.0f} tokens ({share:.0%} of the thinking)."
        )
    print("A plain cut leaves no reply. To measure an engine's budget, give this run to `thinklab sweep` as --data.")
    _save_chart(run)


def _print_summary(run: "tl.Run") -> None:
    from thinklab.analysis.source import RunView
    from thinklab.analysis.summary import format_summary, summarize_source

    source = RunView(run)
    print(format_summary(summarize_source(source, source.grid(), warn=False)))


def _save_chart(run: "tl.Run") -> None:
    from thinklab.views.charts import save_chart

    save_chart(run, run.path / "accuracy.png")
    print(f"Run: {run.path}\nChart: {run.path / 'accuracy.png'}")


def _report(arguments: argparse.Namespace) -> None:
    from thinklab.views.report import write_report

    runs = [tl.load_run(folder) for folder in arguments.runs]
    path = arguments.out or runs[0].path / ("report.html" if len(runs) == 1 else "comparison.html")
    print(write_report(runs, path, **_given(arguments, REPORT_FLAGS)))


def _serve(arguments: argparse.Namespace) -> None:
    from thinklab.server import serve

    api_key = arguments.api_key or os.environ.get("THINKLAB_API_KEY")
    options: dict[str, Any] = _given(arguments, SERVE_FLAGS) | {"api_key": api_key}
    serve(lambda: tl.load_model(arguments.model, **_given(arguments, MODEL_FLAGS)), **options)


def _audit(arguments: argparse.Namespace) -> None:
    print(tl.audit(_connect(arguments.url, _given(arguments, CONNECT_FLAGS | _AUDIT_FLAGS))))


def _doctor(_: argparse.Namespace) -> None:
    from thinklab.doctor import diagnose

    print(diagnose())


def _parser() -> Parser:
    parser = Parser(prog="thinklab", description="How long should this model think?", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"thinklab {tl.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[[argparse.Namespace], None], text: str) -> Parser:
        added = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        added.set_defaults(action=action)
        return added

    sweep = command("sweep", _sweep, "measure accuracy over thinking and response budgets")
    sweep.add_argument("--model", required=True, help="demo, a folder, a hub id or a server's URL")
    sweep.add_argument("--data", required=True, help="demo, a benchmark's name, a hub id, a file or an imported run")
    sweep.add_argument("--dry-run", action="store_true", help="only bound the tokens and memory")
    sweep.add_argument("--progress", action=argparse.BooleanOptionalAction, default=True, help="show a progress bar")
    sequence = "also try each rule with this sequence injected at the budget; \\n is a line break; may be repeated"
    sweep.add_argument("--inject", action="append", type=_marker, metavar="TEXT", help=sequence)
    sweep.add_argument("--inject-ids", action="append", type=_ids, dest="inject", metavar="IDS", help="the same as ids")
    _add_flags(sweep, "the sweep", SWEEP_FLAGS)
    _add_flags(sweep, "the problems", DATA_FLAGS)
    _add_flags(sweep, "the model", MODEL_FLAGS)
    _add_flags(sweep, "a server (its key is read from THINKLAB_API_KEY)", CONNECT_FLAGS)

    traces = command("import-traces", _import_traces, "make a run of logged outputs, with no model")
    traces.add_argument("logs", nargs="+", metavar="FILE", help="named columns, OpenAI responses or lm-eval samples")
    traces.add_argument("--tokenizer", required=True, help="demo, a folder or a hub id; no weights are needed")
    traces.add_argument("--progress", action=argparse.BooleanOptionalAction, default=True, help="show a progress bar")
    _add_flags(traces, "the log", IMPORT_FLAGS)

    report = command("report", _report, "write a report of one run or several")
    report.add_argument("runs", nargs="+", metavar="DIR", help="a run folder")
    report.add_argument("--out", "-o", help=".html, .md, .pdf, .tex, .csv or .parquet (default: report.html in DIR)")
    _add_flags(report, "the report", REPORT_FLAGS)

    serve = command("serve", _serve, "serve a model through an OpenAI-compatible API")
    serve.add_argument("--model", required=True, help="demo, a folder or a hub id")
    serve.add_argument(
        "--logits-processors",
        nargs="+",
        choices=["ThinkingBudgetLogitsProcessor"],
        help="accepted as in FastDeploy; this processor is always on",
    )
    _add_flags(serve, "the server", SERVE_FLAGS)
    _add_flags(serve, "the model", MODEL_FLAGS)

    audit = command("audit", _audit, "check that a server keeps its thinking budget")
    audit.add_argument("url", metavar="URL", help="the server; its key is read from THINKLAB_API_KEY")
    _add_flags(audit, "the server", CONNECT_FLAGS | _AUDIT_FLAGS)

    command("doctor", _doctor, "show what is installed and which back end would run")
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"thinklab: warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    words: list[str] = []
    for word in sys.argv[1:] if argv is None else argv:
        if re.match(r"-\d", word) and words and words[-1] in ("--thinking", "--response"):
            word = f"{words.pop()}={word}"  # argparse would take -1,4 for a flag, and say nothing of budgets
        words.append(word)
    arguments = _parser().parse_args(words)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            arguments.action(arguments)
        except (ThinklabError, OSError, KeyboardInterrupt) as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            first = "interrupted" if interrupted else f"error: {error}"
            print(f"thinklab: {first}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
            return 130 if interrupted else 2 if isinstance(error, InputError) else 1
    return 0
