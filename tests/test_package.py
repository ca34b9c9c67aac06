import ctypes
import inspect
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import networkx as nx
import pytest

import kfuse
from build_support.libraries import LIBRARIES, ZIG_REQUIREMENT

ROOT = Path(__file__).parents[1]
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def libraries_sought(code):
    """The loader logs what it looks for, found or not, so this tells without a GPU too."""
    environment = os.environ | {"LD_DEBUG": "libs", "KFUSE_ATTACH": "0"}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True).stderr


def test_importing_looks_for_the_driver_only_to_attach():
    before, _, after = libraries_sought(
        "import kfuse, kfuse.cli, os; kfuse.Queue('cpu'); os.write(2, b'<imported>');"
        "kfuse.backends.cuda.driver.gpu_count()"
    ).partition(b"<imported>")
    assert b"libcuda.so" not in before
    assert b"libcuda.so" in after


def test_every_data_file_goes_into_the_wheel():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    data = [path for path in ROOT.glob("kfuse/**/*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    assert ROOT / "kfuse/py.typed" in data
    built = [library.path for library in LIBRARIES]
    assert [path for path in data if not any(map(path.match, patterns + built))] == []


def call_backend(hook, folder, *arguments, **environment):
    code = f"import sys, build_support.backend as backend; print(backend.{hook}(*sys.argv[1:]))"
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.check_output(command, cwd=folder, env=os.environ | environment, text=True).splitlines()[-1]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The contents of an sdist, made from a copy of the tree, since building leaves files behind."""
    pytest.importorskip("setuptools", "70.1")
    folder = tmp_path_factory.mktemp("build")
    shutil.copytree(ROOT, folder / "tree", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "tests"))
    name = call_backend("build_sdist", folder / "tree", folder)
    with tarfile.open(folder / name) as sdist:
        assert [each for each in sdist.getnames() if each.endswith(".so")] == []
        sdist.extractall(folder, filter="data")
    return folder / name.removesuffix(".tar.gz")


@pytest.mark.slow
@needs_cc
def test_an_sdist_builds_a_wheel_for_any_python_with_its_libraries(unpacked, tmp_path):
    name = call_backend("build_wheel", unpacked, tmp_path)
    assert "-py3-none-linux_" in name
    with zipfile.ZipFile(tmp_path / name) as wheel:
        assert all(each.startswith("kfuse") for each in wheel.namelist())
        for library in LIBRARIES:
            ctypes.CDLL(wheel.extract(library.path, tmp_path))


@needs_cc
@pytest.mark.parametrize("hook", ["get_requires_for_build_wheel", "get_requires_for_build_editable"])
def test_zig_is_asked_for_only_without_a_working_compiler(unpacked, hook):
    assert ZIG_REQUIREMENT not in call_backend(hook, unpacked, CC="")
    assert ZIG_REQUIREMENT in call_backend(hook, unpacked, CC="", PATH="")
    assert ZIG_REQUIREMENT in call_backend(hook, unpacked, CC="false")


def test_all_lists_exactly_what_is_public():
    public = {name for name, value in vars(kfuse).items() if name[0] != "_" and not isinstance(value, type(kfuse))}
    assert public == set(kfuse.__all__)


@pytest.mark.parametrize("name", kfuse.__all__)
def test_what_is_public_has_a_docstring(name):
    public = getattr(kfuse, name)
    members = vars(public) if inspect.isclass(public) else {}
    methods = {
        key: each
        for key, each in members.items()
        if inspect.isfunction(each) or isinstance(each, property | classmethod)
    }
    assert public.__doc__
    assert [key for key, each in methods.items() if key[0] != "_" and not each.__doc__] == []


def test_every_error_is_a_kfuse_error():
    errors = [value for name, value in vars(kfuse.errors).items() if name.endswith("Error")]
    assert kfuse.LaunchError in errors
    assert all(issubclass(error, kfuse.Error) for error in errors)


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and for type checking count too."""
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("kfuse", cache_dir=None)
    imports = nx.DiGraph({module: graph.find_modules_directly_imported_by(module) for module in graph.modules})
    assert imports.number_of_edges() > 1000
    assert [sorted(cycle) for cycle in nx.strongly_connected_components(imports) if len(cycle) > 1] == []
