"""The calls that load code, and look for names in it."""

import os
from collections.abc import Sequence
from pathlib import Path

from cuda.bindings.driver import CUmoduleLoadingMode

from kfuse.errors import CompileError
from kfuse.frontends import sources
from kfuse.frontends.cuda.declarations import Declarations
from kfuse.frontends.program import Program
from kfuse.frontends.recipe import Recipe
from kfuse.interop.emulator import images
from kfuse.interop.emulator.abi import Failure, Resource, Status, require
from kfuse.interop.emulator.code import Function, Kernel, Library, Module
from kfuse.interop.emulator.contexts import Contexts
from kfuse.interop.emulator.devices import Devices
from kfuse.interop.emulator.engine import Engine
from kfuse.interop.emulator.loading import image_at, ptx_in
from kfuse.interop.emulator.memory import Memory


class Modules:
    """Answers the calls about modules. `files` are the program's sources, which have the names of parameters."""

    def __init__(
        self, engine: Engine, devices: Devices, contexts: Contexts, memory: Memory, files: Sequence[Path], process: int
    ) -> None:
        self._engine, self._host, self._contexts, self._memory = engine, engine.host, contexts, memory
        self._capability, self._folder = devices.capability, Path(f"/proc/{process}/cwd")
        text = "\n".join(file.read_text(errors="replace") for file in files if file.is_file())
        self._declaration_of = Declarations(text).of if text else None

    def function(self, handle: int) -> Function:
        """A kernel stands for its function in the current context."""
        if kernel := Kernel.find(handle):
            return kernel.library.module_in(self._contexts.current).function(kernel)
        return Function.of(handle)

    def cuModuleLoadData(self, out: int, image: int) -> None:
        self._load_module(out, image_at(self._host, image))

    cuModuleLoadDataEx = cuModuleLoadFatBinary = cuModuleLoadData

    def cuModuleLoad(self, out: int, path: int) -> None:
        self._load_module(out, self._read_file(path))

    def cuModuleUnload(self, module: Module) -> None:
        require(module.library.is_hidden, Status.CUDA_ERROR_NOT_PERMITTED)
        module.library.release()

    def cuModuleGetFunction(self, out: int, module: Module, name: int) -> None:
        self._host.store(out, module.function(module.library.kernel(self._text(name))).handle)

    def cuModuleGetGlobal_v2(self, out: int, out_size: int, module: Module, name: int) -> None:
        variable = module.library.variable(self._text(name))
        self._host.offer(out, module.address_of(variable))
        self._host.offer(out_size, len(variable.initial))

    def cuModuleGetLoadingMode(self, out: int) -> None:
        self._host.store(out, CUmoduleLoadingMode.CU_MODULE_LAZY_LOADING, "i")

    def cuLibraryLoadData(self, out: int, image: int) -> None:
        self._host.store(out, self._load(image_at(self._host, image)).handle)

    def cuLibraryLoadFromFile(self, out: int, path: int) -> None:
        self._host.store(out, self._load(self._read_file(path)).handle)

    def cuLibraryUnload(self, library: Library) -> None:
        library.release()

    def cuLibraryGetKernel(self, out: int, library: Library, name: int) -> None:
        self._host.store(out, library.kernel(self._text(name)).handle)

    def cuLibraryGetModule(self, out: int, library: Library) -> None:
        self._host.store(out, library.module_in(self._contexts.current).handle)

    def cuLibraryGetGlobal(self, out: int, out_size: int, library: Library, name: int) -> None:
        self.cuModuleGetGlobal_v2(out, out_size, library.module_in(self._contexts.current), name)

    def cuKernelGetFunction(self, out: int, kernel: Kernel) -> None:
        self._host.store(out, self.function(kernel.handle).handle)

    def cuKernelGetLibrary(self, out: int, kernel: Kernel) -> None:
        self._host.store(out, kernel.library.handle)

    def cuFuncGetModule(self, out: int, function: Function) -> None:
        self._host.store(out, function.module.handle)

    def _text(self, address: int) -> str:
        return os.fsdecode(self._host.string(address))

    def _read_file(self, path: int) -> bytes:
        try:
            return sources.read_bytes(self._folder / self._text(path))
        except CompileError:
            raise Failure(Status.CUDA_ERROR_FILE_NOT_FOUND) from None

    def _load_module(self, out: int, image: bytes) -> None:
        context = self._contexts.current
        self._host.store(out, self._load(image, context).module_in(context).handle)

    def _load(self, image: bytes, *owners: Resource) -> Library:
        with self._engine.compiling():
            if not image.startswith(images.MAGIC):
                return Library(self._engine, self._memory, self._program_in(image), *owners)
            try:
                contents = images.contents_of(image)
            except Exception:  # pickle lets errors of many kinds through
                raise Failure(Status.CUDA_ERROR_INVALID_IMAGE) from None
            return Kernel.fused(Library(self._engine, self._memory, None, *owners), *contents).library

    def _program_in(self, image: bytes) -> Program:
        if (ptx := ptx_in(image, self._capability)) is None:
            self._engine.complain(
                f"a module has no PTX that {self._engine.device.name} can run: build it with nvcc "
                f"-arch=sm_{self._capability} or an older one, and a cubin with -lineinfo"
            )
            raise Failure(Status.CUDA_ERROR_NO_BINARY_FOR_GPU)
        return Program(Recipe("ptx", ptx, declaration_of=self._declaration_of))
