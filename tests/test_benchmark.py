"""The benchmark's command, its verdicts, and the figures that the manual takes from it. No test looks at a time."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import chart
import host
import kfuse
import long_loops
import steps
import tables
import targets
from contenders import PEERS, Bench, Outcome
from harness import environment_with_kfuse
from loop_cases import RandomLaunches
from workloads import WORKLOADS

ROOT = Path(__file__).parents[1]


def run_with(**seconds):
    contenders = {name: {"seconds": each, "launches": 6, "kernels": 1} for name, each in seconds.items()}
    measured = {
        "steps": {"chain": {"floor": 1.0, "contenders": contenders, "faults": []}},
        "host": {},
        "first_result": {},
    }
    return measured | {"device": "cuda:0", "hardware": "a card"}


def test_one_command_writes_json_and_a_chart(tmp_path):
    options = ["chain", "--device", "cpu", "--size", "2000", "--parts", "steps", "--peers", "numpy", "--out", tmp_path]
    command = [sys.executable, ROOT / "benchmarks/run.py", *options]
    printed = subprocess.check_output(command, env=environment_with_kfuse(), text=True)
    chain = json.loads((tmp_path / "results.json").read_text())["steps"]["chain"]
    assert (set(chain["contenders"]), chain["faults"]) == ({"region", "replay", "unfused", "numpy"}, [])
    assert "| chain " in printed
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")


def test_long_loops_run_for_chosen_cases(tmp_path):
    options = ["cg", "sizes", "random_reads", "--device", "cpu", "--size", "600", "--parts", "loops", "--out", tmp_path]
    command = [sys.executable, ROOT / "benchmarks/run.py", *options, "--loop-seconds", "1e-6", "--loop-trials", "2"]
    printed = subprocess.check_output(command, env=environment_with_kfuse(), text=True)
    loops = json.loads((tmp_path / "results.json").read_text())["loops"]
    found = {name: (each["launches"], len(each["trials"]), each["faults"]) for name, each in loops.items()}
    assert found == {"cg": (8, 1, []), "sizes": (12, 1, []), "random_reads": (72, 2, [])}
    assert "| random_reads " in printed


def test_a_long_loop_with_other_bits_or_a_failed_process_is_a_fault(monkeypatch):
    monkeypatch.setenv("KFUSE_DEVICE", "cpu")
    with kfuse.fuse(False) as region:
        loop, answers = RandomLaunches(8), iter([{"x": np.zeros(1)}, {"x": -np.zeros(1)}])
    loop.LAUNCHES_IN_A_STEP, loop.results = 1, answers.__next__
    assert long_loops.trial(loop, region.queue, 1, 0)["faults"] == ["fusion changes x"]
    failed = dict(long_loops.measure(["sizes"], long_loops.Settings("no such device", 8, 1, 1)))
    assert tables.faults({"loops": failed}) == ["WRONG: sizes: its process ended with status 1"]


def test_a_long_loop_is_judged_by_the_medians_of_its_trials():
    def trials(*times):
        same = {"steps": 1, "launches": 1, "kernels": 1, "faults": []}
        return long_loops.summary([same | {"off": off, "on": on} for off, on in times])

    loops = {"even": trials((2, 9), (2, 2), (1, 2)), "slower": trials((2, 2.2)), "failed": {"faults": ["it ended"]}}
    verdicts = targets.verdicts(run_with() | {"loops": loops})
    assert [(round(each.ratio, 2), each.holds) for each in verdicts] == [(1, True), (0.91, False)]


def test_the_memory_of_a_worker_is_counted():
    code = "data = b'x' * (200 << 20); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert host.peak_of(host.workers_memory, worker.stdout.readline) > 200 << 20
        worker.communicate(b"\n")


def test_a_wrong_peer_is_a_fault_and_a_broken_one_is_noted(monkeypatch):
    monkeypatch.setitem(PEERS, "wrong", lambda bench: Outcome({"z": np.zeros(100)}, lambda: 1.0))
    monkeypatch.setitem(PEERS, "broken", lambda bench: 1 / 0)
    bench = Bench("chain", WORKLOADS["chain"](np.random.default_rng(0), 100), kfuse.Queue("cpu"), None)
    measured = steps.measure(bench, ["broken", "wrong"], 1e9)
    assert (measured["faults"], list(measured["failures"])) == (["wrong has z wrong"], ["broken"])


def test_a_miss_is_judged_and_printed_as_one():
    results = run_with(replay=1.03, graph=10.3)
    assert [(round(each.ratio, 2), each.holds) for each in targets.verdicts(results)] == [(1.03, False), (10, True)]
    assert tables.markdown(tables.targets(results)).count("**no**") == 1


def test_planning_has_a_bound_in_seconds():
    verdicts = targets.verdicts(run_with() | {"host": {"planning": {"100": 0.6, "1000": 6}}})
    assert [(each.bound, each.holds) for each in verdicts] == [(12, True), (5, False)]


@pytest.mark.parametrize("run", ["h100", "cpu"])
def test_the_manuals_tables_are_those_of_the_saved_runs(run):
    results = json.loads((ROOT / f"benchmarks/results/{run}.json").read_text())
    page = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    assert not any(each["faults"] or each["failures"] for each in results["steps"].values())
    assert [title for title, rows in tables.TABLES.items() if tables.markdown(rows(results)) not in page] == []


def test_a_loss_is_red_in_the_chart(tmp_path):
    for peer_seconds, is_loss in ((0.9, True), (1.1, False)):
        chart.draw(run_with(replay=1.0, xla=peer_seconds), tmp_path / "chart.svg")
        assert (chart.SLOWER in (tmp_path / "chart.svg").read_text()) == is_loss
