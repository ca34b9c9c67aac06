"""How much measuring it takes to tell rivals apart. A session judges trials by it before it loads the compiler."""

from collections.abc import Sequence

ROUNDS = 3
_NOISE_SECONDS, _NOISE_SHARE = 1e-6, 0.01


def fastest(seconds: Sequence[float]) -> int:
    """Return the first rival, unless another is faster by more than noise."""
    best = min(range(len(seconds)), key=seconds.__getitem__)
    return best if seconds[0] - seconds[best] > max(_NOISE_SECONDS, _NOISE_SHARE * seconds[best]) else 0
