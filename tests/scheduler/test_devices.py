import re

import numpy as np
import pytest

import kfuse
from kfuse.backends.cuda import driver
from kfuse.backends.nvptx import codegen
from kfuse.ir import llvm

SYSTEM_ATOMICS = [
    *[(operation, "i32", np.int32) for operation in ("add", "sub", "and", "or", "xor", "xchg", "min", "umin")],
    *[("uinc_wrap", "i32", np.int32), ("udec_wrap", "i32", np.int32), ("max", "i64", np.int64)],
    *[("umax", "i64", np.int64), ("xchg", "double", np.float64), ("nand", "i32", np.int32)],
    *[("fadd", "half", np.float16), ("fadd", "float", np.float32), ("fadd", "double", np.float64)],
]


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.delenv("KFUSE_DEVICE", raising=False)
    monkeypatch.setattr(driver, "gpu_count", lambda: 0)


def test_without_a_gpu_the_default_is_the_cpu(no_gpu):
    assert kfuse.Queue().device == "cpu"
    with pytest.raises(kfuse.DeviceError, match=r"no NVIDIA GPU.*'cpu'"):
        kfuse.Queue("cuda")


def test_an_unusable_gpu_is_never_a_silent_cpu_run(no_gpu, monkeypatch):
    def broken():
        raise kfuse.DeviceError("the GPU could not start")

    monkeypatch.setattr(driver, "gpu_count", broken)
    with pytest.raises(kfuse.DeviceError, match=r"could not start.*KFUSE_DEVICE=cpu"):
        kfuse.Queue()
    assert kfuse.Queue("cpu").device == "cpu"


def test_kfuse_device_sets_the_default(monkeypatch):
    monkeypatch.setenv("KFUSE_DEVICE", "sim:sm_80")
    assert (kfuse.Queue().device, kfuse.Queue("cpu").device) == ("sim:sm_80", "cpu")
    monkeypatch.setenv("KFUSE_DEVICE", "gpu")
    with pytest.raises(kfuse.DeviceError, match="KFUSE_DEVICE is 'gpu'"):
        kfuse.Queue()


@pytest.mark.parametrize("name", ["", "gpu", "cpu:1", "cuda:-1", "cuda:99", "sim:sm_1", 0])
def test_unknown_devices(name):
    with pytest.raises(kfuse.DeviceError):
        kfuse.Queue(name)


def test_only_a_gpu_takes_a_stream():
    with pytest.raises(kfuse.DeviceError, match="no CUDA streams"):
        kfuse.Queue("cpu", stream=0)


def ptx_and_results(device, program, data):
    queue = kfuse.Queue(device)
    array = queue.array(data)
    with queue.fusion(False) as region:
        queue.launch(program["k"], 1, 1, array)
    return region.report.kernels[0].ptx, array.numpy().tolist()


@pytest.mark.parametrize("gpu", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
class TestAtomicScopes:
    def test_only_system_atomics_get_system_scope(self, gpu):
        source = "__global__ void k(int* a) { a[2] = atomicAdd_system(a, 5); atomicMax(a + 1, 7); }"
        ptx, results = ptx_and_results(gpu, kfuse.Program.from_cuda(source), np.int32([1, 2, 3]))
        assert {(".add" in atom, ".sys" in atom) for atom in re.findall(r"atom\S+", ptx)} == {(True,) * 2, (False,) * 2}
        assert results == [6, 7, 1]

    @pytest.mark.parametrize(("operation", "of", "dtype"), SYSTEM_ATOMICS)
    def test_every_operation_keeps_its_scope_and_meaning(self, gpu, operation, of, dtype):
        program = kfuse.Program.from_llvm(f"""
            target triple = "nvptx64-nvidia-cuda"
            define ptx_kernel void @k(ptr %target) {{
              %other = getelementptr {of}, ptr %target, i64 1
              %operand = load {of}, ptr %other
              %old = atomicrmw {operation} ptr %target, {of} %operand monotonic
              store {of} %old, ptr %other
              ret void
            }}""")
        data = np.array([-6, 3], dtype)
        ptx, results = ptx_and_results(gpu, program, data)
        assert {".sys" in atom for atom in re.findall(r"atom\.\S+", ptx)} == {True}
        assert results == ptx_and_results("cpu", program, data)[1]


def test_ptx_is_as_new_as_the_assembler_allows():
    ptx = codegen.emit_ptx(llvm.read("define ptx_kernel void @k() { ret void }"), "sm_80")
    assert f".version 9.{codegen.assembler_version()[1]}\n" in ptx
    assert codegen.assemble(ptx, "k", "sm_80")[0].startswith(b"\x7fELF")
