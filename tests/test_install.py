"""The wheel, the workstation's environment file, and what importing does."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_the_wheel_sweeps_and_reports_away_from_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = {Path(name).name for name in wheel.namelist()}
    assert {"py.typed", "LICENSE", "samples.parquet", *(path.name for path in (ROOT / "kernels").iterdir())} <= names
    script = (
        "from thinklab import cli, shipped\n"
        "assert not cli.main('sweep --model demo --data demo --limit 2 --out run'.split())\n"
        "assert not cli.main(['report', 'run'])\n"
        "print(shipped.DEMO_MODEL)"
    )
    printed = python("-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}).stdout
    assert Path(printed.splitlines()[-1]).is_relative_to(tmp_path / "site")
    assert (tmp_path / "run" / "report.html").stat().st_size > 10_000


def test_the_environment_file_has_every_dependency_and_one_paddle():
    def names(requirements):
        return {re.match(r"[\w.-]+", text)[0].replace("_", "-").removeprefix("python-") for text in requirements}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = names(re.findall(r"^ +- (\w.*)$", (ROOT / "environment.yml").read_text(), re.MULTILINE))
    assert names(project["dependencies"] + extras["notebooks"] + extras["server"]) - listed == {"paddlepaddle"}
    assert {"paddlepaddle-gpu", "cupy"} <= listed


def test_importing_is_light_and_silent_and_even_paddle_leaves_logging_alone():
    script = (
        "import logging, os, sys\n"
        "state = lambda: (logging.root.level, logging.root.handlers[:], os.environ.get('OMP_NUM_THREADS'))\n"
        "before = state()\n"
        "import thinklab\n"
        "assert not {'numpy', 'pandas', 'paddle', 'matplotlib'} & set(sys.modules)\n"
        "assert all(getattr(thinklab, name) for name in thinklab.__all__)\n"
        "thinklab.load_model('demo', backend='paddle', device='cpu')\n"
        "assert state() == before and 'torch' not in sys.modules"
    )
    done = python("-c", script, cwd=ROOT)
    assert done.stdout + done.stderr == ""
