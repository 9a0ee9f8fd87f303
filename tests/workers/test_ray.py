"""Sweeps on a real Ray that stays on this machine."""

import copy
import dataclasses
import ipaddress
import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec

import pandas as pd
import psutil
import pytest

import thinklab as tl
from tests.processes import has_ended
from tests.sweeps.dials import ASKED, EFFORT, TEMPLATE
from tests.sweeps.helpers import assert_same_run, warns
from thinklab.errors import BackendError
from thinklab.sweeps.sources import fleet
from thinklab.sweeps.sources.cluster import ray_cluster

pytestmark = [pytest.mark.slow, pytest.mark.skipif(find_spec("ray") is None, reason="Ray is not installed")]
GRID = {"thinking": [0, 16, None], "response": [4, None], "samples": 2, "progress": False}
SMALL = {"source": "demo", "backend": "paddle", "device": "cpu", "max_num_seqs": 4}


@pytest.fixture(autouse=True)
def no_cluster_of_the_user(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture(scope="module")
def data(demo_data):
    """The first is a conversation, whose history the workers must get too."""
    history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello!"}]
    first = dataclasses.replace(demo_data[0], messages=history + demo_data[0].messages)
    return tl.Dataset([first, *demo_data[1:12]], demo_data.name, demo_data.prompt)


@pytest.fixture(scope="module")
def alone(demo, data, tmp_path_factory):
    return tl.sweep(demo, data, **GRID, out=tmp_path_factory.mktemp("alone"))


def after_each_answer(monkeypatch, action):
    """Calls `action(slots, updates)` in the driver, whenever it has listened to its workers."""
    collect = fleet.Fleet._collect

    def collect_and_act(self):
        updates = collect(self)
        action(self._slots, updates)
        return updates

    monkeypatch.setattr(fleet.Fleet, "_collect", collect_and_act)


def kill(slot):
    import ray

    os.kill(ray.get(slot.actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)


def test_two_workers_give_the_rows_of_one_on_a_confined_ray(tmp_path, monkeypatch, data, alone):
    before, environment, handler = set(psutil.Process().children(True)), dict(os.environ), signal.getsignal(15)
    homes, started, commands, addresses = {}, set(), set(), set()

    def watch(slots, updates):
        for place, slot in enumerate(slots):
            if not slot.loaded:  # or one might finish everything while the other is loading
                sys.modules["ray"].wait(list(slot.calls))
            for problem_id, _ in slot.held:
                homes.setdefault(problem_id, set()).add(place)
        if started or not updates:
            return
        for process in set(psutil.Process().children(True)) - before:
            with suppress(psutil.Error):
                commands.add(" ".join(process.cmdline()))
                addresses.update(end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end)
                started.add(process)

    after_each_answer(monkeypatch, watch)
    run = tl.sweep(SMALL, data, **GRID, workers=2, out=tmp_path)
    pd.testing.assert_frame_equal(run.samples, alone.samples)
    assert run.cost == alone.cost
    assert {tuple(places) for places in homes.values()} == {(0,), (1,)}

    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)
    left = psutil.wait_procs(started, timeout=30)[1]
    assert [process for process in left if not has_ended(process)] == []
    assert not sys.modules["ray"].is_initialized()
    assert signal.getsignal(15) is handler
    assert os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == environment.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")


class TestOnARunningRay:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def ray():
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("RAY_ADDRESS", raising=False)
            with ray_cluster() as ray:
                yield ray
                assert ray.is_initialized()

    def test_a_killed_workers_problems_are_redone(self, tmp_path, monkeypatch, data, alone):
        killed = []

        def kill_one(slots, updates):
            if not killed and any(update.records for update in updates):
                killed.append(max(slots, key=lambda slot: len(slot.held)))
                kill(killed[0])

        after_each_answer(monkeypatch, kill_one)
        with warns("worker_died", " [1-9] unfinished problems"):
            run = tl.sweep(SMALL, data, **GRID, workers=2, out=tmp_path)
        pd.testing.assert_frame_equal(run.samples, alone.samples)

    def test_a_dead_workers_trunks_go_on_from_their_last_stretch(self, tmp_path, monkeypatch, data, alone):
        class Eager(fleet.RayWorker):
            def begin(self, *arguments):
                from thinklab.sweeps.sources import base

                base.KEEP_SECONDS = 0
                super().begin(*arguments)

        held = []

        def kill_one(slots, updates):
            if not held and any(update.stretches for update in updates):
                held.extend(job.record.generated_tokens for job in slots[0].held.values())
                kill(slots[0])

        monkeypatch.setattr(fleet, "RayWorker", Eager)
        after_each_answer(monkeypatch, kill_one)
        with warns("worker_died"):
            run = tl.sweep(SMALL, data, **GRID, workers=1, out=tmp_path)
        assert sum(held) > 0
        pd.testing.assert_frame_equal(run.samples, alone.samples)
        assert run.cost == alone.cost

    @pytest.mark.filterwarnings("ignore:a worker died")
    def test_repeated_deaths_stop_the_run_resumably(self, tmp_path, monkeypatch, demo, data, alone):
        finished, killed = [], []

        def kill_all(slots, updates):
            finished.extend(record for update in updates for record in update.records)
            if finished and slots[0].loaded and slots[0].actor not in killed:
                killed.append(slots[0].actor)
                kill(slots[0])

        after_each_answer(monkeypatch, kill_all)
        monkeypatch.setattr(fleet, "MOST_DEATHS", 2)
        with pytest.raises(BackendError, match="2 workers died") as caught:
            tl.sweep(SMALL, data, **GRID, workers=1, out=tmp_path)
        assert "the same call goes on" in caught.value.__notes__[0]
        with warns("partial_run"):
            assert len(tl.load_run(tmp_path).samples) == 6 * len(finished)
        pd.testing.assert_frame_equal(tl.sweep(demo, data, **GRID, out=tmp_path).samples, alone.samples)

    def test_workers_go_on_from_the_references_to_the_cells(self, tmp_path, demo, data):
        options = {"thinking": [0, 8], "grader": "agreement", "progress": False}
        run = tl.sweep(SMALL, data[:2], **options, workers=1, out=tmp_path / "ray")
        assert_same_run(run, tl.sweep(demo, data[:2], **options, out=tmp_path / "here"))

    def test_a_worker_with_other_weights_is_refused(self, tmp_path, demo, data):
        model = copy.copy(demo)
        model._record = demo._record | {"fingerprint": "as before the files changed"}
        with pytest.raises(BackendError, match="differ in weights"):
            tl.sweep(model, data, **GRID, workers=1, out=tmp_path)

    def test_the_command_joins_ray_address_and_loads_no_model_itself(self, tmp_path, ray, alone):
        code = "import sys; from thinklab.cli import main; sys.exit(main() or 'paddle' in sys.modules)"
        flags = "--model demo --device cpu --data demo --limit 2 --thinking 16 --workers 1"
        address = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        jobs = len(ray._private.state.jobs())
        command = [sys.executable, "-c", code, "sweep", *flags.split(), "--out", tmp_path]
        done = subprocess.run(command, env=os.environ | address, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert len(ray._private.state.jobs()) == jobs + 1
        assert tl.load_run(tmp_path).completion("p1", thinking=16) == alone.completion("p1", thinking=16)


def test_workers_give_each_level_and_stated_budget_its_trunk(data, tmp_path):
    recipe = SMALL | {"chat_template": TEMPLATE}
    options = {"rules": [EFFORT, ASKED], "thinking": [8, None], "max_tokens": 12, "progress": False}
    run = tl.sweep(recipe, data[:2], **options, workers=1, out=tmp_path / "ray")
    assert_same_run(run, tl.sweep(recipe, data[:2], **options, out=tmp_path / "here"))
