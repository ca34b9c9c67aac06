import pytest

from goldens import CASES, FOLDER, files_of, toolchain


@pytest.mark.skipif(toolchain() != (FOLDER / "toolchain.txt").read_text(), reason="the files are of other compilers")
@pytest.mark.parametrize("name", CASES)
def test_the_plan_and_the_ptx_are_as_stored(name):
    stored = {path.name: path.read_text() for path in FOLDER.glob(f"{name}.*")}
    assert files_of(name) == stored, "if the change is meant, run `make golden`"
