"""Has setuptools build the C libraries as if they were extensions. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext

from build_support.libraries import LIBRARIES, compile_library

BY_NAME = {library.path.partition(".")[0].replace("/", "."): library for library in LIBRARIES}
bdist_wheel = Distribution().get_command_class("bdist_wheel")  # before setuptools 70.1, the package wheel has it


class BuildLibraries(build_ext):  # type: ignore[misc]
    def get_ext_filename(self, name: str) -> str:
        """No Python's tag is in the file's name. `name` comes with its package or without."""
        *package, stem = name.split(".")
        files = (Path(library.path).name for library in LIBRARIES)
        return str(Path(*package, next(file for file in files if file.startswith(f"{stem}."))))

    def build_extension(self, extension: Extension) -> None:
        compile_library(BY_NAME[extension.name], Path(self.get_ext_fullpath(extension.name)))


class WheelForAnyPython(bdist_wheel):  # type: ignore[misc, valid-type]
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension(name, library.sources) for name, library in BY_NAME.items()],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForAnyPython},
)
