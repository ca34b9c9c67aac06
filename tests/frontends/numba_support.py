"""Runs Numba kernels on host data."""

import numpy as np


def upload(queue, value):
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(upload(queue, item) for item in value)
    return queue.array(value) if isinstance(value, np.ndarray) else value


def run(queue, kernel, grid, block, *args, **options):
    """Return what the last argument holds after the launch."""
    args = upload(queue, args)
    queue.launch(kernel, grid, block, *args, **options)
    return args[-1].numpy()
