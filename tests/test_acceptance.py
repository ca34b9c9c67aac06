"""The benchmark's workloads and the hazards, judged as `benchmarks/check.py` judges them."""

import numpy as np
import pytest

import check
from hazards import HAZARDS
from workloads import TEST_SIZE, WORKLOADS

CASES = WORKLOADS | HAZARDS


@pytest.mark.parametrize("name", CASES)
def test_case_holds(device, name):
    workload = CASES[name](np.random.default_rng(TEST_SIZE), TEST_SIZE)
    assert list(check.faults(workload, device, count_kernels=device != "cpu")) == []
