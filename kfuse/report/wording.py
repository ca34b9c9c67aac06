"""How every form of a report spells numbers and names."""

from collections.abc import Iterable

from kfuse.frontends.kernel import Dim3

_LONGEST_LABEL = 60
_UNITS = ("KiB", "MiB", "GiB", "TiB")


def printable(text: str) -> str:
    """Spell out, as Python does, what would be invisible, steer a terminal or fail to encode."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def clipped(text: str, longest: int = _LONGEST_LABEL) -> str:
    """Return a printable text of at most this length."""
    text = printable(text[: longest + 1])
    return text if len(text) <= longest else text[: longest - 3] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number} {plural(number, noun)}"


def plural(number: int, noun: str) -> str:
    return noun if number == 1 else noun + ("es" if noun.endswith("ch") else "s")


def size(nbytes: int) -> str:
    if nbytes < 1024:
        return counted(nbytes, "byte")
    power = min((nbytes.bit_length() - 1) // 10, len(_UNITS))
    return f"{nbytes / 1024**power:.1f} {_UNITS[power - 1]}"


def microseconds(seconds: float) -> str:
    return f"{1e6 * seconds:.1f} us"


def extents(shape: Dim3) -> str:
    """Return a grid or a block without its trailing ones, as `32x8`."""
    return "x".join(map(str, shape)).removesuffix("x1").removesuffix("x1")


def ranges(positions: Iterable[int]) -> str:
    """Return ascending positions as `0-3,7`."""
    runs: list[list[int]] = []
    for position in positions:
        if runs and runs[-1][-1] == position - 1:
            runs[-1].append(position)
        else:
            runs.append([position])
    return clipped(",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs))
