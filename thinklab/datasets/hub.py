"""Benchmarks by name, and any other dataset that the `datasets` library can load."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thinklab.datasets.tables import SourceRow, check_row_count
from thinklab.errors import InputError

_PROBE_SECONDS = 5
_LETTER_PROMPT = (
    "Answer this multiple-choice question. Think step by step, and make the last line of your reply "
    "'Answer: X', where X is the letter of your choice.\n\n{question}"
)
_MMLU_PRO_PROMPT = (
    "Answer this multiple-choice question. Think step by step, and finish with "
    '"the answer is (X)", where X is the letter of your choice.\n\n{question}'
)


@dataclass(frozen=True)
class Benchmark:
    """Where a benchmark lives on the hub. `metadata` maps the columns worth keeping to their names here."""

    repository: str
    config: str
    split: str
    kind: str = "math"
    prompt: str | None = None  # None: the kind's default, which for maths is the usual prompt
    answer: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)


BENCHMARKS = {
    "gsm8k": Benchmark("openai/gsm8k", "main", "test"),
    "math500": Benchmark(
        "HuggingFaceH4/MATH-500", "default", "test", metadata={"subject": "subject", "level": "level"}
    ),
    "aime24": Benchmark("HuggingFaceH4/aime_2024", "default", "train"),
    "aime25": Benchmark("yentinglin/aime_2025", "default", "train"),
    "mmlu_pro": Benchmark(
        "TIGER-Lab/MMLU-Pro",
        "default",
        "test",
        "choice",
        _MMLU_PRO_PROMPT,
        metadata={"category": "category", "src": "src"},
    ),
    "gpqa_diamond": Benchmark(
        "Idavidrein/gpqa",
        "gpqa_diamond",
        "train",
        "choice",
        _LETTER_PROMPT,
        metadata={"High-level domain": "subject", "Subdomain": "subdomain"},
    ),
    "arc_challenge": Benchmark("allenai/ai2_arc", "ARC-Challenge", "test", "choice", _LETTER_PROMPT),
    "mgsm": Benchmark("juletxara/mgsm", "en", "test", answer="answer_number"),
}


def download(repository: str | Path, config: str | None, split: str | None) -> Any:
    """Return what `datasets` loads from a hub id or a folder: one split if it is named, or else all of them."""
    import datasets  # takes seconds

    folder = repository if isinstance(repository, Path) else None
    try:
        if folder and any((folder / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            if config is not None:
                raise ValueError("a saved dataset has no configs")
            return choose_split(datasets.load_from_disk(str(folder)), folder.name, split)
        with contextlib.nullcontext() if folder else _offline_if_unreachable(datasets.config):
            return datasets.load_dataset(str(repository), config, split=split)
    except InputError:
        raise
    except Exception as error:  # datasets, huggingface_hub and their HTTP client each have errors of their own
        raise InputError(_explain(str(repository), error, local=folder is not None)) from error


@contextlib.contextmanager
def _offline_if_unreachable(settings: Any) -> Iterator[None]:
    """Go straight to the cache when the hub does not answer, which `datasets` does only after long retries."""
    from huggingface_hub import get_session

    offline = settings.HF_HUB_OFFLINE
    if not offline:
        try:
            get_session().head(settings.HF_ENDPOINT, timeout=_PROBE_SECONDS)
        except Exception:  # the HTTP client, and so its errors, differ between versions of huggingface_hub
            settings.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        settings.HF_HUB_OFFLINE = offline


def _explain(repository: str, error: Exception, local: bool) -> str:
    detail = " ".join(str(error).split())[:400]
    told = f"{type(error).__name__} {detail}".lower()
    if not local and "gated" in told:
        return (
            f"{repository} is a gated dataset. Accept its terms at https://huggingface.co/datasets/{repository}, "
            "then sign in with `hf auth login` or set HF_TOKEN."
        )
    if not local and any(word in told for word in ("connect", "offline", "timeout", "timed out", "reach")):
        return (
            f"Cannot reach the Hugging Face hub for {repository}, and it is not in the cache. Check the network, "
            "HF_ENDPOINT and HF_HUB_OFFLINE, or pass a local file of the problems."
        )
    advice = "Check config= and split=."
    if "notfound" in told:
        advice = (
            "Check the name."
            if local
            else "There is no such local file either. If it is private or gated, set HF_TOKEN."
        )
    return f"Cannot load {repository}: {detail} {advice}"


def choose_split(data: Any, name: str, split: str | None) -> Any:
    """Return the split named, or else the test split, or else the only one."""
    if not isinstance(data, Mapping):
        if split is not None:
            raise InputError(f"{name} has no splits to choose from: leave split= out.", field="split")
        return data
    chosen = split or (next(iter(data)) if len(data) == 1 else "test")
    if chosen not in data:
        raise InputError(f"{name} has no split {chosen!r}. Pass split= with one of: {', '.join(data)}.", field="split")
    return data[chosen]


def rows_of(data: Any, name: str) -> list[SourceRow]:
    """Return the rows of a `datasets.Dataset`, with class labels by their names."""
    if not hasattr(data, "__len__"):
        raise InputError(f"{name} is a stream. Pass list(stream.take(n)) for its first n rows.")
    check_row_count(len(data), name)
    # Arrow leaves images and audio undecoded.
    rows = data.with_format("arrow")[:].to_pylist() if hasattr(data, "with_format") else list(data)
    for column, feature in getattr(data, "features", {}).items():
        if labels := getattr(feature, "names", None):
            for row in rows:
                row[column] = labels[row[column]] if row[column] is not None and row[column] >= 0 else None
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]
