"""The plans that a forwarder has been offered, as its own tables, and the trials among their ways.

Loading the compiler takes a second, which may be most of a program's loop. So this needs none of it, and keeps what it
sends in the disk cache. A later process that announces the same contexts, modules and kernels gets that at once. It
cannot be wrong for it, since the tables test all else that a plan relies on.
"""

import hashlib
import os
import struct
import threading
import time
from typing import NamedTuple

from kfuse.cache import Shelf
from kfuse.interop.driver.messages import HAS_LAYOUT, WORD, Channel, News, Order, Timed, words
from kfuse.interop.driver.settings import Settings
from kfuse.interop.driver.trials import Outcome, Trial

_MOST_REMEMBERED = 16
RECALLING_SECONDS = 10  # the process before this one may have left its session behind, to finish a plan
_TIMES = struct.Struct("<3Q")


class Offer(NamedTuple):
    """A plan for entries of given shapes. Each order starts with the random number of what it defines."""

    name: str
    number: int
    launches: int
    last_kernel: int
    orders: tuple[tuple[int, bytes], ...]
    best: int
    """The way to run it, or 0 if none gains."""
    modest: int
    """The way that needs no scratch."""
    rivals: tuple[int, ...]
    """The ways that are still to be timed. Where nobody waits, the last is its launches as written."""
    waits: bool
    least_seconds: float
    """Of its launches as written, if a faster way need not be compared with them, or else 0."""


class _Kept(NamedTuple):
    description: bytes
    offers: tuple[Offer, ...] = ()


_KEPT: Shelf[_Kept] = Shelf("offer", _Kept, Offer)


def new_number() -> int:
    return int.from_bytes(os.urandom(WORD)) | 1


class Offers:
    """Sends a forwarder its plans, new or from the disk. The channel's thread calls `note` and `recall`."""

    def __init__(self, channel: Channel, settings: Settings) -> None:
        self.channel, self._waits = channel, settings.waits
        self.by_name: dict[str, Offer] = {}
        self.results: dict[str, Outcome] = {}
        """Of the trials that are over."""
        self._lock, self._sent = threading.RLock(), set[bytes]()
        self.recalls = settings.fuses and not (settings.waits or settings.reports)
        """Whether offers come from the disk. A report needs the plans themselves."""
        self._history = hashlib.sha256(ascii((settings.device, os.environ.get("CUDA_FORCE_PTX_JIT"))).encode())
        self._keys: dict[int, str] = {}
        self._unrecalled: dict[int, float] = {}
        """The kernels that had no offers on disk, each with the time at which to stop looking."""
        self._trials: dict[int, tuple[str, Trial]] = {}
        """By the number of each of their ways, with the name of their offer."""

    @property
    def history(self) -> str:
        """Stands for all contexts, modules and kernels so far."""
        return self._history.hexdigest()

    def note(self, kind: int, body: bytes) -> None:
        if kind in (News.CONTEXT, News.MODULE, News.KERNEL):
            self._history.update(words(kind, len(body)) + body)
        if kind == News.KERNEL:
            self._keys[kernel := int.from_bytes(body[:WORD], "little")] = self.history
            if self.recalls and any(body[HAS_LAYOUT]):
                self._unrecalled[kernel] = time.monotonic() + RECALLING_SECONDS
        elif kind == News.RECALL:
            self.recall()
            self.channel.send(Order.RECALLED)
        elif kind == News.TIMES and (head := _TIMES.unpack_from(body))[0] == Timed.WAY:
            seconds = [each / 1000 for (each,) in struct.iter_unpack("<f", body[_TIMES.size :])]
            with self._lock:
                self._note_run(head[1], head[2] / 1e6, seconds)

    def recall(self) -> bool:
        """Send what the disk cache has for the kernels so far. Return whether to look again."""
        for kernel, until in list(self._unrecalled.items()):
            kept = _KEPT.get(self._keys[kernel])
            if (kept and kept.offers) or time.monotonic() > until:
                del self._unrecalled[kernel]
            self._send_kept(kept)
        return bool(self._unrecalled)

    def recall_all(self) -> None:
        """Another process may have added to what was recalled."""
        for key in self._keys.values():
            self._send_kept(_KEPT.get(key))

    def describe(self, kernel: int, description: bytes) -> None:
        with self._lock:
            self._send_once(Order.DESCRIPTION, description := words(kernel) + description)
            if not self._waits and _KEPT.get(self._keys[kernel]) is None:
                _KEPT.put(self._keys[kernel], _Kept(description))

    def add(self, offer: Offer, *, is_new: bool = False) -> Offer:
        """Return the offer of its name that the forwarder then has."""
        with self._lock:
            if offer.name not in self.by_name:
                if offer.rivals:
                    trial = Trial(offer.rivals, offer.launches, compares=not offer.waits, least=offer.least_seconds)
                    self._trials |= dict.fromkeys(offer.rivals, (offer.name, trial))
                self.replace(offer, remembers=is_new)
            return self.by_name[offer.name]

    def replace(self, offer: Offer, *, remembers: bool = True) -> None:
        with self._lock:
            self.by_name[offer.name] = offer
            for kind, body in offer.orders:
                self._send_once(Order(kind), body)
            self._send_turns(offer)
            if remembers and not offer.waits:
                self._remember(offer)

    def launches_of(self, way: int) -> int:
        with self._lock:
            return next(
                each.launches for each in self.by_name.values() if any(x[:WORD] == words(way) for _, x in each.orders)
            )

    def _remember(self, offer: Offer) -> None:
        """Keep it on disk with its newest kernel, or take it off if no way gains."""
        if (key := self._keys.get(offer.last_kernel)) and (kept := _KEPT.get(key)):
            others = [each for each in kept.offers if each.name != offer.name][1 - _MOST_REMEMBERED :]
            _KEPT.put(key, kept._replace(offers=(*others, offer) if offer.best else tuple(others)))

    def _send_kept(self, kept: _Kept | None) -> None:
        if kept:
            with self._lock:
                self._send_once(Order.DESCRIPTION, kept.description)
                for offer in kept.offers:
                    self.add(offer)

    def _send_once(self, kind: Order, body: bytes) -> None:
        if (key := words(kind) + body[:WORD]) not in self._sent:
            self._sent.add(key)
            self.channel.send(kind, body)

    def _send_turns(self, offer: Offer) -> None:
        trial = self._trials[offer.rivals[0]][1] if offer.rivals else None
        usual, turns = (trial.usual, trial.turns) if trial else (offer.best, [])
        is_unproven, patience = (trial.is_first_look, round(1e6 * trial.patience)) if trial else (False, 0)
        head = offer.number, usual, offer.modest, offer.best, is_unproven, patience
        self.channel.send(Order.TURNS, words(*head, *reversed(turns)))

    def _note_run(self, way: int, idle_seconds: float, seconds: list[float]) -> None:
        """The fastest rival runs until the plan itself is at hand, which can choose for each step."""
        name, trial = self._trials[way]
        if not trial.note(way, idle_seconds, seconds):
            return
        if trial.turns:
            self._send_turns(self.by_name[name])
        else:
            self.results[name] = trial.outcome()
            self.replace(self.by_name[name]._replace(best=trial.winner(), rivals=()))
