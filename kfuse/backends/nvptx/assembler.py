"""PTX to a cubin, with nvJitLink. It needs no driver, and runs in a worker."""

from cuda.bindings import nvjitlink

from kfuse import workers
from kfuse.errors import CompileError


def warm_up(count: int = 1) -> None:
    """Have workers load nvJitLink in the background."""
    workers.warm_up(_version, count)


def version() -> tuple[int, int]:
    """Return the CUDA release of the copy that workers load, which need not be one that this process has loaded."""
    return workers.call(_version)


def library_path() -> str | None:
    """Return the file of the copy that workers load, or None if there is none."""
    return workers.call(_library_path)


def assemble(ptx: str, name: str, architecture: str) -> tuple[bytes, str]:
    """Return the cubin of `ptx`, and the assembler's account of it. `name` is for messages."""
    return workers.call(_assemble, ptx, name, architecture)


def _version() -> tuple[int, int]:
    major, minor = nvjitlink.version()
    return major, minor


def _library_path() -> str | None:
    from kfuse.cache import toolkit  # slow to import, and needed once for each installation

    return toolkit.load("nvJitLink")


def _assemble(ptx: str, name: str, architecture: str) -> tuple[bytes, str]:
    options = [f"-arch={architecture}", "-verbose", "-no-cache"]
    try:
        linker = nvjitlink.create(len(options), options)
    except nvjitlink.nvJitLinkError as error:
        release = ".".join(map(str, _version()))
        raise CompileError(f"the assembler of CUDA {release} does not take {architecture}: {error}") from None
    try:
        data = ptx.encode() + b"\0"
        try:
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), name)
            nvjitlink.complete(linker)
        except nvjitlink.nvJitLinkError as error:
            log = _fetch(linker, "error_log").decode(errors="replace").rstrip("\0") or str(error)
            raise CompileError(f"{name} cannot be assembled for {architecture}:\n{log}", log=log) from None
        return _fetch(linker, "linked_cubin"), _fetch(linker, "info_log").decode(errors="replace")
    finally:
        nvjitlink.destroy(linker)


def _fetch(linker: int, what: str) -> bytes:
    buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
    getattr(nvjitlink, f"get_{what}")(linker, buffer)
    return bytes(buffer)
