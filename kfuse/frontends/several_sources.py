"""The kernels of a binary that was built from several files. Each file keeps its own variables."""

import contextlib
from collections.abc import Sequence

from kfuse.errors import LaunchError
from kfuse.frontends.cached_source import Source
from kfuse.frontends.kernel import Kernel, Variable


class SeveralSources:
    """A `Source` made of several. If many have one kernel, as with a template's instance, the first one's is taken."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self.symbols: dict[str, Source] = {}
        for source in sources:
            self.symbols |= {symbol: source for symbol in source.symbols if symbol not in self.symbols}

    def kernel(self, symbol: str, name: str) -> Kernel:
        return self.symbols[symbol].kernel(symbol, name)

    def variable(self, name: str) -> Variable:
        found = []
        for source in self._sources:
            with contextlib.suppress(LaunchError):
                found.append(source.variable(name))
        if len(found) != 1:
            raise LaunchError(f"{len(found) or 'none'} of the program's files have a variable {name!r}")
        return found[0]
