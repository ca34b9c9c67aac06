"""A program's kernels, under every name by which a user may ask for them."""

from collections.abc import Iterator, Mapping
from typing import Any

from kfuse.errors import UnknownKernelError
from kfuse.frontends.cached_source import Source
from kfuse.frontends.kernel import Kernel
from kfuse.frontends.names import canonical, demangle, signature_of


class KernelTable(Mapping[str, Kernel]):
    """Finds kernels under any of their names, and makes each when it is first asked for."""

    def __init__(self, program: object, source: Source, instances: Mapping[str, str]) -> None:
        """`instances` has the symbol of each instantiation of a template, as the user spelled it."""
        self._program, self._source = program, source
        self._found: dict[str, Kernel] = {}
        self._symbols: dict[str, list[str]] = {}
        """Those that each spelling may mean."""
        self._names: dict[str, str] = {}
        """For each symbol, the shortest name that means no other."""
        signatures = {symbol: signature_of(symbol) for symbol in source.symbols}
        spellings = {symbol: (each.short_name, each.name, str(each)) for symbol, each in signatures.items()}
        for symbol, names in spellings.items():
            for key in {symbol, *map(canonical, (*names, demangle(symbol)))}:
                self._symbols.setdefault(key, []).append(symbol)
        for symbol, names in spellings.items():
            self._names[symbol] = next((each for each in names if self._symbols[canonical(each)] == [symbol]), symbol)
        self._symbols |= {canonical(name): [symbol] for name, symbol in instances.items() if symbol in signatures}

    def __getitem__(self, name: str) -> Kernel:
        if not isinstance(name, str):
            raise UnknownKernelError(f"a kernel's name must be a str, not {type(name).__name__}; {self._contents()}")
        if name not in self._found:
            symbol = self._symbol(name)
            if symbol not in self._found:
                kernel = self._source.kernel(symbol, self._names[symbol])
                kernel._program = self._program
                self._found.setdefault(symbol, kernel)
            self._found[name] = self._found[symbol]
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names.values())

    def __len__(self) -> int:
        return len(self._names)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._program, "kernels")

    def _symbol(self, name: str) -> str:
        matches = [name] if name in self._names else self._symbols.get(canonical(name), [])
        if len(matches) == 1:
            return matches[0]
        if matches:
            overloads = ", ".join(repr(self._names[symbol]) for symbol in matches)
            raise UnknownKernelError(f"the kernel {name!r} is overloaded; ask for one of {overloads}")
        advice = f"; to compile a template, pass instantiate=[{name!r}]" if "<" in name else ""
        raise UnknownKernelError(f"there is no kernel {name!r}; {self._contents()}{advice}")

    def _contents(self) -> str:
        return f"the program has {', '.join(self) or 'no kernels'}"
