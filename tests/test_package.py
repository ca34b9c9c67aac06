import inspect
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import kfuse


def libraries_sought(code):
    """The loader logs what it looks for, found or not, so this tells without a GPU too."""
    environment = os.environ | {"LD_DEBUG": "libs"}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True).stderr


def test_importing_does_not_look_for_the_driver():
    before, _, after = libraries_sought(
        "import kfuse, kfuse.cli, os; kfuse.Queue('cpu'); os.write(2, b'<imported>');"
        "kfuse.backends.cuda.driver.gpu_count()"
    ).partition(b"<imported>")
    assert b"libcuda.so" not in before
    assert b"libcuda.so" in after


def test_every_data_file_goes_into_the_wheel():
    root = Path(__file__).parents[1]
    patterns = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    data = [path for path in root.glob("kfuse/**/*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    assert root / "kfuse/py.typed" in data
    assert [path for path in data if not any(map(path.match, patterns))] == []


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
