"""Finds the device code of each source file that went into a binary."""

import re
from dataclasses import dataclass

from kfuse.frontends.binaries import elf, fatbin
from kfuse.frontends.binaries.fatbin import Image, Kind
from kfuse.frontends.binaries.scanning import without_comments

_LINKED, _RELOCATABLE, _LISTED_PTX = ".nv_fatbin", "__nv_relfatbin", ".nv_debug_ptx_txt"
_TARGET = re.compile(r"\.target\s+(?:sm|compute)_(\d{1,4})([af]?)")
_PARAMETERS = re.compile(r"\A\.nv\.constant0\.")  # only kernels have such a section


@dataclass(frozen=True)
class DeviceModule:
    """What nvcc made of one source file. Each list has the oldest architecture first."""

    ptx: list[Image]
    cubins: list[Image]

    @classmethod
    def of(cls, images: list[Image]) -> "DeviceModule":
        ordered = sorted(images, key=lambda each: (each.capability, each.suffix))
        return cls(*([each for each in ordered if each.kind is kind] for kind in (Kind.PTX, Kind.CUBIN)))


def is_binary(data: bytes) -> bool:
    return data.startswith((elf.MAGIC, fatbin.MAGIC))


def modules_in(data: bytes) -> list[DeviceModule]:
    """Return the modules of a fatbin, a cubin, an object, a library or an executable, or raise `DamagedError`."""
    if elf.is_cubin(data):
        return [_module_of_a_cubin(data)]
    return [module for module in map(DeviceModule.of, _fatbins_in(data)) if module.ptx or module.cubins]


def has_link_time_ir(data: bytes) -> bool:
    """Whether a binary has code that `-dlto` left for the linker."""
    return any(each.kind is Kind.LINK_TIME_IR for images in _fatbins_in(data) for each in images)


def newest_for(images: list[Image], capability: int) -> Image | None:
    """Return the one that a GPU's driver takes of a module's PTX, or of its cubins."""
    return next((each for each in reversed(images) if each.runs_on(capability)), None)


def kernels_in(cubin: Image) -> list[str]:
    return [_PARAMETERS.sub("", name) for name in elf.sections_of(cubin.data, _PARAMETERS.match)]


def text_of(ptx: Image) -> str:
    return ptx.data.rstrip(b"\0").decode(errors="replace")


def loose_ptx(ptx: bytes, options: str = "") -> Image:
    """Return PTX from outside a fatbin as an image for the target that it names. With none, its capability is 0."""
    target = _TARGET.search(without_comments(ptx.decode(errors="replace")))
    capability, suffix = (int(target[1]), target[2]) if target else (0, "")
    return Image(Kind.PTX, capability, suffix, options, memoryview(ptx))


def _fatbins_in(data: bytes) -> list[list[Image]]:
    is_elf = data.startswith(elf.MAGIC)
    rows = elf.sections_of(data, {_LINKED, _RELOCATABLE}.__contains__).values() if is_elf else [data]
    return [images for row in rows for images in fatbin.read_fatbins(row)]


def _module_of_a_cubin(data: bytes) -> DeviceModule:
    """With `-lineinfo`, the assembler keeps its input, with zeros for line ends and without its options."""
    listed = b"".join(elf.sections_of(data, _LISTED_PTX.__eq__).values()).replace(b"\0", b"\n")
    ptx = loose_ptx(listed)
    cubin = Image(Kind.CUBIN, ptx.capability, ptx.suffix, "", memoryview(data))
    return DeviceModule([ptx] if ptx.capability else [], [cubin])
