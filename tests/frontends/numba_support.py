"""Runs Numba kernels on host data."""

import numpy as np
import pytest
from numba.cuda.cudadrv import nvvm

from kfuse.frontends.numba.internals import supply_row_stack


def require_numbas_back_end():
    supply_row_stack()
    try:
        nvvm.NVVM()
    except Exception as error:
        pytest.skip(f"needs libNVVM: {error}")


def upload(queue, value):
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(upload(queue, item) for item in value)
    return queue.array(value) if isinstance(value, np.ndarray) else value


def run(queue, kernel, grid, block, *args, **options):
    """Return what the last argument holds after the launch."""
    args = upload(queue, args)
    queue.launch(kernel, grid, block, *args, **options)
    return args[-1].numpy()
