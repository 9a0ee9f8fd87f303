"""Where the kernels, the demo data and the study's table are: inside the wheel, or beside the package in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent

KERNELS = _ROOT / "kernels"
DEMO_MODEL = _ROOT / "data" / "demo-model"
DEMO_PROBLEMS = _ROOT / "data" / "demo.jsonl"
STUDY_SAMPLES = _ROOT / "results" / "smollm3-gsm8k" / "samples.parquet"
