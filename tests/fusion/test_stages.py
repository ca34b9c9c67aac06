"""The driver of fusion's stages."""

import pytest

from fusion.batches import launch_of, plan_of
from harness import cuda
from kfuse import CompileError
from kfuse.fusion.launch import Batch
from kfuse.fusion.pipeline import StageError


@pytest.fixture
def batch():
    twice = cuda("KERNEL twice(float* a, int n) { ID; if (i < n) a[i] *= 2; }")["twice"]
    return Batch(tuple(launch_of(twice, 500, buffers=(buffer,)) for buffer in (0, 0, 1, 1)))


def test_the_plan_is_dumped_after_each_stage(monkeypatch, tmp_path, batch):
    monkeypatch.setenv("KFUSE_DUMP", str(tmp_path))
    plan_of(batch)
    texts = {path.name: path.read_text() for path in tmp_path.glob("twice.plan*")}
    assert {name: (text.count("kernel "), text.count("no code yet")) for name, text in texts.items()} == {
        "twice.plan.1-partition.txt": (2, 2),
        "twice.plan.2-pull_producers.txt": (2, 2),
        "twice.plan.3-write_kernels.txt": (2, 0),
        "twice.plan.4-merge_horizontally.txt": (1, 0),
        "twice.plan.5-repeat_reductions.txt": (1, 0),
        "twice.plan": (1, 0),
    }


@pytest.mark.parametrize(("cause", "raised"), [(KeyError, StageError), (CompileError, CompileError)])
def test_a_failure_names_its_stage(batch, cause, raised):
    def assemble(_):
        raise cause("planted")

    with pytest.raises(raised, match="in the fusion stage write_kernels"):
        plan_of(batch, assemble)
