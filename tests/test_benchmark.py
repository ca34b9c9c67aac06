"""The benchmark's command, its verdicts, and the figures that the manual takes from it. No test looks at a time."""

import json
import math
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import chart
import first_result
import host
import kfuse
import long_loops
import merge
import steps
import tables
import targets
from contenders import PEERS, SETTLING_RUNS, Bench, Launches, Outcome, compiled_by_torch, in_periods
from harness import environment_with_kfuse
from kfuse.backends.registry import OPENERS, find_device
from kfuse.fusion.schedule import loops as tiling
from kfuse.scheduler.plans.trials import ROUNDS
from loop_cases import RandomLaunches
from scheduler.background import TimedSim
from time_loops import LOOPS, TIMED_LOOPS
from workloads import WORKLOADS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run_with(**seconds):
    contenders = {name: {"seconds": each, "launches": 6, "kernels": 1} for name, each in seconds.items()}
    measured = {
        "steps": {"chain": {"floor": 1.0, "contenders": contenders, "faults": []}},
        "host": {},
        "first_result": {},
    }
    return measured | {"device": "cuda:0", "hardware": "a card"}


def run_with_loops(**speedups):
    def row(speedup):
        ours = {"seconds": 1e-6, "launches": 48, "kernels": 6, "depth": 8}
        contenders = {"replay": ours, "graph": {"seconds": 1e-6 * speedup}}
        return {"steps": 48, "contenders": contenders, "same_bits": True, "faults": []}

    return run_with() | {"cores": 1, "steps": {}, "time_loops": {name: row(each) for name, each in speedups.items()}}


def loop_bench(name, device="cpu", size=1024):
    return Bench(name, TIMED_LOOPS[name](np.random.default_rng(0), size), kfuse.Queue(device), None)


def run_script(script, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / script, *arguments]
    return subprocess.run(command, env=environment_with_kfuse(), text=True, capture_output=True, check=False)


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


def test_time_loops_run_alone_and_merge_into_a_saved_run(tmp_path):
    before = json.loads((ROOT / "benchmarks/results/cpu.json").read_text())
    before |= {"hardware": find_device("cpu").description, "size": 1024}
    (saved := tmp_path / "saved.json").write_text(json.dumps(before))
    options = ["heat2d", "yee_unaligned", "--device", "cpu", "--size", "1024", "--parts", "time_loops"]
    ended = run_script("run.py", *options, "--out", tmp_path, "--merge", saved)
    assert ended.returncode == 0, ended.stderr
    own, after = (json.loads(path.read_text()) for path in (tmp_path / "results.json", saved))
    found = {name: (each["steps"], each["same_bits"], *each["contenders"]) for name, each in own["time_loops"].items()}
    assert found == dict.fromkeys(("heat2d", "yee_unaligned"), (21, True, "region", "replay", "unfused"))
    assert {name: set(each["seconds"]) for name, each in own["loop_planning"].items()} == {
        "heat2d": {"region", "replay"}
    }
    assert "| yee_unaligned " in ended.stdout
    assert (own["steps"], after["steps"], after["time_loops"]) == ({}, before["steps"], own["time_loops"])
    assert after["bytes_per_second"] == before["bytes_per_second"]


def test_merging_replaces_only_the_rows_that_were_measured(tmp_path):
    saved, run = tmp_path / "saved.json", tmp_path / "run.json"
    merge.write(run_with_loops(heat2d=1, yee=2) | {"steps": run_with(replay=1)["steps"]}, saved)
    merge.write(run_with_loops(yee=3, solver=4), run)
    assert run_script("merge.py", saved, run).returncode == 0
    assert merge.read(saved) == run_with_loops(heat2d=1, yee=3, solver=4) | {"steps": run_with(replay=1)["steps"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"hardware": "another card"}', "its hardware is another card"),
        ('{"hardware": "a card", "size": 7}', "its size is 7"),
        ("[]", "holds no results"),
        ("{", "cannot read"),
    ],
)
def test_figures_that_do_not_compare_are_not_merged(tmp_path, text, message):
    (saved := tmp_path / "saved.json").write_text(text)
    with pytest.raises(merge.MergeError, match=message):
        merge.merged(saved, run_with() | {"size": 8})


def test_a_merge_is_refused_before_the_run(tmp_path):
    (saved := tmp_path / "saved.json").write_text('{"hardware": "another card"}')
    ended = run_script("run.py", "--device", "cpu", "--out", tmp_path, "--merge", saved)
    assert (ended.returncode, "cannot merge" in ended.stderr, [*tmp_path.iterdir()]) == (1, True, [saved])


def test_a_time_loop_is_timed_for_each_step_beside_its_own_peers(monkeypatch):
    bench = loop_bench("heat2d", "sim", 4096)
    right = bench.workload.formula(np, bench.workload.inputs)
    monkeypatch.setitem(PEERS, "graph", lambda bench: Outcome(right, lambda: 42.0))
    measured = steps.measure_loop(bench, list(PEERS))
    assert (list(measured["contenders"]), measured["faults"]) == (["region", "replay", "unfused", "graph"], [])
    assert measured["contenders"]["graph"]["seconds"] == 2
    assert measured["contenders"]["replay"]["depth"] > 1


def test_other_bits_from_the_rival_that_is_kept_are_a_fault(monkeypatch):
    def settle(self, step):
        return (results := self.results()) | {"rr": np.nextafter(results["rr"], 0)}

    monkeypatch.setattr(Launches, "settle", settle)
    results = run_with_loops() | {"time_loops": {"solver": steps.measure_loop(loop_bench("solver"), [])}}
    assert tables.faults(results) == [f"WRONG: solver: {way} changes rr once settled" for way in ("region", "replay")]
    assert "**no**" in tables.markdown(tables.time_loops(results))


def test_a_time_loop_that_fails_is_a_fault_without_figures(monkeypatch):
    monkeypatch.setattr(steps, "replayed", lambda bench: 1 / 0)
    results = run_with_loops() | {"time_loops": {"heat2d": steps.measure_loop(loop_bench("heat2d"), [])}}
    results["loop_planning"] = first_result.measure_planning(["heat2d"], "no such device", 64)
    assert len(tables.faults(results)) == 3
    assert targets.verdicts(results) == []
    assert "WRONG: heat2d: ZeroDivisionError" in tables.as_text(results)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_no_rival_is_tried_after_settling(monkeypatch, is_recorded):
    most_rivals = tiling._DEPTHS_OF_THE_BEST + (tiling._MOST_SHAPES - 1) * tiling._DEPTHS_OF_A_RIVAL
    assert 1 + ROUNDS * most_rivals < SETTLING_RUNS
    device, marks = TimedSim(lambda call: 1.0), []
    monkeypatch.setitem(OPENERS, "timed", lambda: device)
    timestamp = device._stream.timestamp
    device._stream.timestamp = lambda: marks.append(None) or timestamp()
    launches = Launches(loop_bench("heat2d", "timed", 4096))
    launches.settling_runs = SETTLING_RUNS
    with launches.queue.record() as graph:
        launches.launch_all()
    launches.settle(step := graph.replay if is_recorded else lambda: launches.step(True))
    in_the_trial = len(marks)
    step()
    assert 0 < in_the_trial == len(marks)


@pytest.mark.parametrize("name", TIMED_LOOPS)
def test_a_formula_called_for_each_period_is_the_whole_loop(name):
    loop = TIMED_LOOPS[name](np.random.default_rng(0), 1024)
    by_periods = in_periods(loop, loop.formula, np, list(range(loop.steps)))(loop.inputs)
    np.testing.assert_equal(by_periods, loop.formula(np, loop.inputs))


@pytest.mark.parametrize("name", ["yee", "solver"])
def test_torch_compiles_a_period_once(name):
    torch = pytest.importorskip("torch")
    loop, counts = LOOPS[name](np.random.default_rng(0), 1024), pytest.importorskip("torch._dynamo.utils").counters
    before = counts["stats"]["unique_graphs"]
    results = compiled_by_torch(loop, "cpu")({name: torch.from_numpy(data) for name, data in loop.inputs.items()})
    assert counts["stats"]["unique_graphs"] == before + 1
    for array, want in loop.formula(np, loop.inputs).items():
        np.testing.assert_allclose(results[array].numpy(), want, atol=1e-4)


@pytest.mark.parametrize("name", ["heat2d", "yee"])
@pytest.mark.parametrize("size", [1024, 900, 10_007])
def test_unaligned_rows_are_no_multiple_of_16_bytes(name, size):
    aligned, loop = (TIMED_LOOPS[each](np.random.default_rng(0), size) for each in (name, f"{name}_unaligned"))
    assert {math.isqrt(data.size) * data.itemsize % 16 for data in loop.inputs.values()} == {8}
    assert loop.steps == aligned.steps


def test_time_loops_are_judged_by_their_targets():
    assert list(targets.LOOPS_OVER_THE_GRAPH) == list(LOOPS)
    speedups = dict.fromkeys(LOOPS, 6) | {"heat2d_unaligned": 4.2, "yee_unaligned": 3.9}
    planning = {"yee": {"seconds": {"region": 1, "replay": 5.5}}, "solver": {"seconds": {"region": 2, "replay": 2}}}
    results = run_with_loops(**speedups) | {"loop_planning": planning}
    *own, mean, heat2d, yee, planned = verdicts = targets.verdicts(results)
    assert [each.what.split(":")[0] for each in own if not each.holds] == ["yee", "grayscott", "yee_small"]
    found = [(round(each.ratio, 2), round(each.bound, 2), each.holds) for each in (mean, heat2d, yee, planned)]
    assert found == [(6, 3.6, True), (0.7, 0.67, True), (0.65, 0.67, False), (5.5, 5, False)]
    assert tables.markdown(tables.targets(results)).count("**no**") == sum(not each.holds for each in verdicts)
    assert list(tables.time_loops(results))[1] == ["heat2d", "48", "48", "6", "8", "1.00", "6.00", "6.00", "5.5", "yes"]


def test_a_part_of_the_loops_has_no_mean_and_a_run_without_them_no_table():
    assert [each.bound for each in targets.verdicts(run_with_loops(heat3d=2, yee_unaligned=9))] == [1.55]
    assert "time loop" not in tables.as_text(run_with_loops()).lower()
    assert [tables.markdown(rows(run_with())) for rows in (tables.time_loops, tables.loop_planning)] == ["", ""]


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
