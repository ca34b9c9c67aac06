import pytest

from planted_faults import FAULTS, ROOT


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_each_fault_still_has_its_place(fault):
    source = (ROOT / "kfuse" / fault.file).read_text()
    assert source.count(fault.right) == 1
    if fault.file.endswith(".py"):
        compile(source.replace(fault.right, fault.wrong), fault.file, "exec")
