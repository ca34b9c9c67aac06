"""Times a step of one workload or time loop through kfuse and through each peer, and checks every result."""

import importlib
import sys
import traceback
from dataclasses import replace
from typing import Any

import numpy as np

from check import exact_outputs
from contenders import PEERS, Bench, Outcome, in_a_region, installed, replayed, to_host, unfused
from timing import medians

TOLERANCE = 1e-4
PEERS_OF_A_LOOP = ("graph", "torch.compile")
LOOPS_IN_A_BATCH = 5  # each has dozens of steps


def changed_bits(bench: Bench, outcomes: dict[str, Outcome]) -> list[str]:
    """Fused must equal unfused bit for bit, in its first run and with the rival that is timed."""
    plain, found = outcomes["unfused"].results, []
    for name in exact_outputs(bench.workload):
        want = plain[name].tobytes()
        for contender in ("region", "replay"):
            runs = {"": outcomes[contender].results, " once settled": outcomes[contender].settled_results}
            found += [f"{contender} changes {name}{when}" for when, got in runs.items() if got[name].tobytes() != want]
    return found


def wrong_values(bench: Bench, outcomes: dict[str, Outcome]) -> list[str]:
    """Everyone must agree with the formula in double precision."""
    found = []
    xp = importlib.import_module("cupy") if bench.is_on_gpu and installed("cupy") else np
    inputs = bench.workload.inputs
    wide = {
        name: xp.asarray(data).astype(float if data.dtype.kind == "f" else data.dtype) for name, data in inputs.items()
    }
    for name, want in bench.workload.formula(xp, wide).items():
        for contender, outcome in outcomes.items():
            error = xp.linalg.norm(xp.asarray(outcome.results[name]).astype(float) - want)
            if not to_host(error <= TOLERANCE * xp.linalg.norm(want)):
                found.append(f"{contender} has {name} wrong")
    return found


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]


def compare(bench: Bench, peers: list[str], steps: int = 1) -> dict[str, Any]:
    """`steps` is how many steps one run of the workload has."""
    outcomes = {"region": in_a_region(bench)}  # first, so that its first result pays for all the compiling
    outcomes |= {"replay": replayed(bench), "unfused": unfused(bench)}
    failures = {}
    for peer in peers:
        try:
            if (outcome := PEERS[peer](bench)) is not None:
                outcomes[peer] = outcome
        except Exception as error:  # one peer's failure must not cost the run
            failures[peer] = describe(error)
            print(f"{peer} failed on {bench.name}: {failures[peer]}", file=sys.stderr)
    seconds = dict(zip(outcomes, medians([outcome.timer for outcome in outcomes.values()]), strict=True))
    changed = changed_bits(bench, outcomes)
    return {
        "contenders": {name: outcome.figures(seconds[name] / steps) for name, outcome in outcomes.items()},
        "same_bits": not changed,
        "faults": changed + wrong_values(bench, outcomes),
        "failures": failures,
    }


def measure(bench: Bench, peers: list[str], bandwidth: float) -> dict[str, Any]:
    return {"floor": bench.workload.floor_bytes / bandwidth} | compare(bench, peers)


def measure_loop(bench: Bench, peers: list[str]) -> dict[str, Any]:
    """Return the same for each step of a time loop. One that raises has a fault, and no times."""
    steps, peers = bench.workload.steps, [peer for peer in peers if peer in PEERS_OF_A_LOOP]
    try:
        return {"steps": steps} | compare(replace(bench, runs_in_a_batch=LOOPS_IN_A_BATCH), peers, steps)
    except Exception as error:  # the other loops are still worth measuring
        traceback.print_exc()
        return {"steps": steps, "contenders": {}, "faults": [describe(error)], "failures": {}}
