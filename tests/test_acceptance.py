"""The benchmark's workloads, the time loops and the hazards, judged as `benchmarks/check.py` judges them."""

import numpy as np
import pytest

import check
from hazards import HAZARDS
from time_loops import LOOP_HAZARDS, LOOPS
from workloads import TEST_SIZE, WORKLOADS

CASES = WORKLOADS | HAZARDS | LOOPS | LOOP_HAZARDS


@pytest.mark.parametrize("name", CASES)
def test_case_holds(device, name):
    workload = CASES[name](np.random.default_rng(TEST_SIZE), TEST_SIZE)
    assert list(check.faults(workload, device, count_kernels=device != "cpu")) == []
