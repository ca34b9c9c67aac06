"""`foreign_scripts.py torch|jax STEPS`: small steps that the host bounds, in libraries whose kernels have no PTX.

For each line of its input it runs so many steps, and prints their seconds and a checksum.
"""

import os
import sys
import time

import numpy as np

WIDTH = 256
DATA = np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH)).astype(np.float32) / 16


def with_torch():
    import torch

    x, weights = torch.from_numpy(DATA).cuda()
    return x, lambda x: torch.tanh(x @ weights) + 0.5 * x.softmax(1), lambda x: x.cpu().numpy()


def with_jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # or else its own bits vary between runs
    import jax

    x, weights = map(jax.numpy.asarray, DATA)
    return x, jax.jit(lambda x: jax.numpy.tanh(x @ weights) + 0.5 * jax.nn.softmax(x)), np.asarray


def main() -> None:
    x, step, to_host = {"torch": with_torch, "jax": with_jax}[sys.argv[1]]()
    to_host(step(x))
    for _ in sys.stdin:
        begun = time.perf_counter()
        for _ in range(int(sys.argv[2])):
            x = step(x)
        result = to_host(x)
        print(time.perf_counter() - begun, result.view(np.uint32).sum(dtype=np.uint64), flush=True)


if __name__ == "__main__":
    main()
