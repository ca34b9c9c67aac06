import subprocess
import sys
from pathlib import Path

import pytest

import kfuse
from fuzz.running_loops import check_loop, is_tiled, loop_as_test
from fuzz.time_loops import draw_loop
from harness import GPUS, environment_with_kfuse


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [(7, 8, 10), (18, 19, 23), (25, 26, 36)], ids=lambda seeds: f"from {seeds[0]}")
@pytest.mark.parametrize("device", GPUS)
def test_tiled_equals_unfused(device, seeds):
    """Between them, these loops catch each fault that `planted_faults.py` plants in tiles."""
    tiled = 0
    for loop in map(draw_loop, seeds):
        try:
            with kfuse.Queue(device) as queue:
                tiled += is_tiled(check_loop(queue, loop))
        except Exception as error:
            error.add_note(loop_as_test(loop))
            raise
    assert 2 * tiled > len(seeds)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "streams"), [(137, 1), (148, 1), (156, 1), (173, 1), (160, 0), (192, 0)])
@pytest.mark.parametrize("device", GPUS)
def test_tiles_that_the_cost_model_would_not_pick(queue, seed, streams):
    loop = draw_loop(seed)
    assert bool(loop.tiles.planes) == streams
    assert is_tiled(check_loop(queue, loop)), loop_as_test(loop)


def fuzz(*options):
    command, folder = [sys.executable, "-m", "fuzz", *options], Path(__file__).parents[1]
    return subprocess.run(command, cwd=folder, env=environment_with_kfuse(), capture_output=True, text=True)


def test_one_command_deals_loops_out_to_jobs_and_counts_them():
    run = fuzz("--loops", "1", "--seed", "28", "--jobs", "2")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "1 distinct loops agreed" in run.stdout
    assert "1 (100%) were tiled; 0 failed" in run.stdout
    assert "red-black 1" in run.stdout


def test_a_loop_that_fails_is_printed_as_a_test():
    run = fuzz("--loops", "1", "--seed", "28", "--jobs", "1", "--device", "no such device")
    text = loop_as_test(draw_loop(28))
    assert run.returncode == 1
    assert text in run.stdout
    exec(text, scope := {})
    scope["test_found_loop"](kfuse.Queue("cpu"))
