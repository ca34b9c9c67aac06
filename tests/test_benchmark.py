"""The benchmark's command, its verdicts, and the figures that the manual takes from it. No test looks at a time."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import chart
import kfuse
import steps
import tables
import targets
from contenders import PEERS, Bench, Outcome
from harness import environment_with_kfuse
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


@pytest.mark.parametrize("run", ["h200", "cpu"])
def test_the_manuals_tables_are_those_of_the_saved_runs(run):
    results = json.loads((ROOT / f"benchmarks/results/{run}.json").read_text())
    page = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    assert not any(each["faults"] or each["failures"] for each in results["steps"].values())
    assert [title for title, rows in tables.TABLES.items() if tables.markdown(rows(results)) not in page] == []


def test_a_loss_is_red_in_the_chart(tmp_path):
    for peer_seconds, is_loss in ((0.9, True), (1.1, False)):
        chart.draw(run_with(replay=1.0, xla=peer_seconds), tmp_path / "chart.svg")
        assert (chart.SLOWER in (tmp_path / "chart.svg").read_text()) == is_loss
