import pytest

from fuzz.running_traces import Run, check_run
from harness import gpu_fixture

device = gpu_fixture()


def test_the_oracle_agrees_with_the_driver_alone(device):
    assert ("trace", "updated graph") in check_run(device, Run(0, 10), ["--no-fusion"])[1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 8])
def test_traces_that_wait_for_plans(device, seed):
    assert "--wait" in (run := Run(seed, 12)).options
    assert check_run(device, run)[0]


@pytest.mark.parametrize("seed", [0, 2])
def test_traces_whose_plans_arrive_meanwhile(device, seed):
    """On a busy machine, they may take more traces to come."""
    assert any(check_run(device, Run(seed, traces))[0] for traces in (25, 100, 400))
