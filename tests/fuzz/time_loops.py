"""Random time loops, as people spell them. Each depends on its seed alone, and is free of races by construction."""

import dataclasses
import itertools
import math
import random
from typing import NamedTuple

C_TYPES = {
    "uint8": "unsigned char",
    "int16": "short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
}
SCHEMES = ("swap", "rotate", "copy back", "in place", "red-black", "work array")
EDGES = ("fixed", "periodic", "clamped", "mirrored", "ghosts", "periodic ghosts")
ORDERS = ("rows", "transposed", "reversed", "flat", "grid-stride")
FORCINGS = ("loop", "local array", "look-up", "sine")
MASKS = ("site", "step", "site and step", "value")
_EXTENTS = {1: (40, 3000), 2: (10, 290), 3: (10, 44)}
_ROOMY = {1: (1500,), 2: (60, 180), 3: (36, 36, 80)}  # some small tiles lie far from every edge
_CRAMPED = (14, 14, 30)  # all its tiles are at an edge, and sim is done ten times sooner
_FIRST_FORCED_SEED, _FIRST_LATER_SEED, _FIRST_MASKED_SEED = 100, 200, 1000


class Kernel(NamedTuple):
    """At each site of a box, each of `stores` sets an element to a weighted sum of others, its *taps*."""

    name: str
    box: tuple[tuple[int, int], ...]
    stores: tuple[tuple[int, tuple[int, ...], tuple[tuple[int, tuple[int, ...]], ...]], ...]
    """The parameter, the offset, and the parameter and the shift of each tap."""
    edge: str = "fixed"
    order: str = "rows"
    parity: int | str | None = None
    """With "step", it is given its colour in place of the step's number."""
    has_scalar: bool = False
    logs: bool = False
    """Whether it stores to its last array at the step's number instead."""
    forcing: str | None = None
    """How it computes one more term, from the site and the step's number alone."""
    mask: str | None = None
    """What decides whether it stores at all. A value is that of its first tap."""

    @property
    def arrays(self):
        return 1 + max(k for target, _, taps in self.stores for k in (target, *(source for source, _ in taps)))


class Tiles(NamedTuple):
    """What to run a loop on, whatever the cost model says. It lets tiles stream only on grids too big for sim."""

    depth: int
    """The periods of a pass."""
    planes: int = 0
    narrowing: int = 1
    """Divides the length of a thread's row."""
    seed: int = 0
    """Picks the block."""
    overlap: float = math.inf
    """Tiles that compute each site more often than this are a last resort, since sim takes long over them."""


@dataclasses.dataclass(frozen=True)
class Loop:
    seed: int
    language: str
    dtype: str
    shape: tuple[int, ...]
    padding: int
    scheme: str
    edge: str
    radius: int
    kernels: tuple[Kernel, ...]
    steps: tuple[tuple[tuple[int, tuple[str, ...]], ...], ...]
    """The kernel and the arrays of each launch of each step."""
    run: str
    dead: tuple[str, ...]
    tiles: Tiles | None

    @property
    def names(self):
        return sorted({name for step in self.steps for _, names in step for name in names})

    @property
    def features(self):
        extras = {("extra", kernel.name) for kernel in self.kernels if kernel.name in ("source", "probe")}
        extras |= {("forcing", kernel.forcing) for kernel in self.kernels if kernel.forcing}
        extras |= {("mask", kernel.mask) for kernel in self.kernels if kernel.mask}
        own = {name: getattr(self, name) for name in ("language", "dtype", "scheme", "edge", "radius", "run")}
        own |= {"rank": len(self.shape), "order": self.kernels[0].order, "padding": self.padding}
        own["tiles"] = "planned" if self.tiles is None else "streaming" if self.tiles.planes else "forced"
        return extras | {(topic, str(case)) for topic, case in own.items()}


def draw_loop(seed):
    return _Draw(seed).loop()


class _Draw:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        choice, self.kernels = self.random.choice, []
        is_forced = seed >= _FIRST_FORCED_SEED and self.random.random() < 0.6
        self.rank = choice((1, 2, 2, 3, 3, 3) if is_forced else (1, 2, 2, 2, 3))
        self.shape = tuple(self.random.randint(*_EXTENTS[self.rank]) for _ in range(self.rank))
        self.scheme, self.order = choice(SCHEMES), choice(ORDERS)
        self.edge = choice(("fixed", "ghosts") if self.scheme == "red-black" else EDGES)
        self.radius = 1 if self.rank == 3 else choice((1, 1, 1, 2, 3, 4))
        self.tiles = self._force_tiles() if is_forced else None
        self.here, margin = (0,) * self.rank, self.radius if self.edge in ("fixed", *EDGES[-2:]) else 0
        self.box = tuple((margin, extent - margin) for extent in self.shape)
        self.has_coefficients = self.random.random() < 0.3

    def _force_tiles(self):
        """Draw the grid again, too: it is roomy, but may be thinner than a halo along an axis."""
        choice, between = self.random.choice, self.random.randint
        self.radius = choice((1, 1, 1, 2)) if self.rank == 3 else self.radius
        is_cramped = self.rank == 3 and self.seed >= _FIRST_LATER_SEED and self.random.random() < 0.85
        self.shape = tuple(
            between(2 * self.radius + 2, 12) if self.random.random() < 0.12 else between(least, least * 4 // 3)
            for least in (_CRAMPED if is_cramped else _ROOMY[self.rank])
        )
        planes = choice((0, 11, 14, 14, 32)) if self.rank == 3 else 0
        return Tiles(between(1, 4), planes, choice((1, 2, 4, 4)), self.seed, overlap=6)

    def loop(self):
        choice, chance = self.random.choice, self.random.random
        step_at = getattr(self, "_" + self.scheme.replace(" ", "_").replace("-", "_"))()
        ghosts = [self._ghosts(axis) for axis in range(self.rank)] if "ghosts" in self.edge else []
        source = (
            self._at_a_site("source", (0, self.here, ((0, self.here),)), has_scalar=True) if chance() < 0.3 else None
        )
        probe = self._at_a_site("probe", (1, self.here, ((0, self.here),)), logs=True) if chance() < 0.3 else None
        steps = []
        for step in range(choice((8, 13, 16, 24) if self.tiles else (4, 5, 8, 13, 21, 21, 37, 70))):
            launches, newest = step_at(step)
            launches += [(kernel, (newest,)) for kernel in (source, *ghosts) if kernel is not None]
            steps.append(tuple(launches + [(probe, (newest, "log"))] * (probe is not None)))
        loop = Loop(
            self.seed,
            choice(("cuda", "cuda", "cuda", "numba")),
            choice((*C_TYPES, "uint32", "uint32")),
            self.shape,
            choice((0, 0, 1, 2, 3)) if self.rank > 1 else 0,
            self.scheme,
            self.edge,
            self.radius,
            tuple(self.kernels),
            tuple(steps),
            choice(("region", "region", "graph", "replays")),
            ("w",) * (self.scheme in ("copy back", "work array") and chance() < 0.5),
            self.tiles,
        )
        if self.seed >= _FIRST_LATER_SEED and chance() < 0.3:
            at = choice((0, 0 if source is None else source))
            self.kernels[at] = self.kernels[at]._replace(forcing=choice(FORCINGS))
        if self.seed >= _FIRST_MASKED_SEED and chance() < 0.3:
            self.kernels = [each._replace(mask=choice((None, *MASKS))) for each in self.kernels]
        return dataclasses.replace(loop, kernels=tuple(self.kernels))

    # Each scheme returns what gives a step's launches, and the array that the step has updated.

    def _swap(self):
        kernel = self._stencil([(1, self._taps(0))], 2)
        return lambda step: ([(kernel, ("ab"[step % 2], "ba"[step % 2], *self._extra))], "ba"[step % 2])

    def _rotate(self):
        kernel = self._stencil([(2, (*self._taps(1), (0, self.here)))], 3)
        return lambda step: ([(kernel, (*("abc" * 2)[step % 3 :][:3], *self._extra))], "cab"[step % 3])

    def _copy_back(self):
        forth, back = (
            self._stencil([(1, self._taps(0))], 2),
            self._add("back", self.box, ((0, self.here, ((1, self.here),)),)),
        )
        return lambda _: ([(forth, ("a", "w", *self._extra)), (back, ("a", "w"))], "a")

    def _in_place(self):
        one, other = (self._stencil([(0, ((0, self.here), *self._taps(1)))], 2) for _ in range(2))
        return lambda _: ([(one, ("b", "a", *self._extra)), (other, ("a", "b", *self._extra))], "a")

    def _red_black(self):
        taps = ((0, self.here), *(tap for tap in self._taps(0) if sum(tap[1]) % 2), (0, (*self.here[1:], 1)))
        if self.seed >= _FIRST_MASKED_SEED and self.seed % 2:
            colours = [self._stencil([(0, taps)], 1, parity="step")] * 2
        else:
            colours = [self._stencil([(0, taps)], 1, parity=parity) for parity in range(2)]
        return lambda _: ([(kernel, ("a", *self._extra)) for kernel in colours], "a")

    def _work_array(self):
        fluxes = self._stencil([(2, self._taps(0)), (3, self._taps(1))], 4)
        update = self._stencil([(0, ((0, self.here), *self._taps(3))), (1, ((1, self.here), *self._taps(2)))], 4)
        return lambda _: ([(kernel, ("a", "b", "v", "w", *self._extra)) for kernel in (fluxes, update)], "a")

    @property
    def _extra(self):
        return ("k",) * self.has_coefficients

    def _taps(self, source):
        every = [
            each for each in itertools.product(range(-self.radius, self.radius + 1), repeat=self.rank) if any(each)
        ]
        if self.random.random() < 0.6:
            every = [shift for shift in every if sum(map(bool, shift)) == 1]
        return tuple((source, shift) for shift in self.random.sample(every, self.random.randint(1, min(len(every), 4))))

    def _stencil(self, stores, arrays, **options):
        coefficient = ((arrays, self.here),) * self.has_coefficients
        stores = tuple((target, self.here, (*taps, *coefficient)) for target, taps in stores)
        edge = "fixed" if "ghosts" in self.edge else self.edge
        return self._add("stencil", self.box, stores, edge=edge, has_scalar=self.random.random() < 0.4, **options)

    def _ghosts(self, axis):
        """One thread fills a ghost site at each end. The corners belong to the last axis."""
        extent, layers = self.shape[axis], self.radius
        box = tuple((0, 1) if k == axis else (0, n) if k < axis else self.box[k] for k, n in enumerate(self.shape))
        pairs = [(layers - 1, layers), (extent - layers, extent - layers - 1)]
        if self.edge == "periodic ghosts":
            pairs = [(layers - 1, extent - layers - 1), (extent - layers, layers)]
        along = [[tuple(end * (k == axis) for k in range(self.rank)) for end in pair] for pair in pairs]
        return self._add("ghosts", box, tuple((0, target, ((0, source),)) for target, source in along))

    def _at_a_site(self, name, store, **options):
        site = [self.random.randrange(extent) for extent in self.shape]
        return self._add(name, tuple((k, k + 1) for k in site), (store,), **options)

    def _add(self, name, box, stores, **options):
        self.kernels.append(Kernel(name, box, stores, order=self.order, **options))
        return len(self.kernels) - 1
