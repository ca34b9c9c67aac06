"""Helps with tests of plans that nobody waits for."""

from concurrent.futures import wait

from kfuse.backends.device import Marker
from kfuse.backends.sim import SimDevice, SimStream
from kfuse.planner import background


def settle():
    """Wait until the planner has answered all that it was asked in the background."""
    wait([future for _, future in background._line.requests.copy()])


class _Timestamp(Marker):
    def __init__(self, stream):
        self._stream, self.seconds = stream, stream.now

    @property
    def done(self):
        return not self._stream.is_behind

    def seconds_since(self, earlier):
        return self.seconds - earlier.seconds


class _TimedStream(SimStream):
    now, is_behind = 0.0, False

    def run(self, chain, arguments):
        super().run(chain, arguments)
        self.now += sum(map(self.seconds_of, chain.calls))

    def timestamp(self):
        return _Timestamp(self)


class TimedSim(SimDevice):
    """A sim that passes for a real GPU. `seconds_of` says how long a call takes there."""

    is_hardware = True

    def __init__(self, seconds_of):
        super().__init__()
        self._stream = _TimedStream()
        self._stream.seconds_of = seconds_of
