import copy
import gc
import multiprocessing
import pickle
import pickletools
import shutil
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding
import numpy as np
import pytest

import kfuse
from kfuse import Program

SAMPLES = Path(__file__).parent / "samples"
SOURCE = """
#warning mind the gap
__device__ int total = 40;
typedef float real;
template <class T> __global__ void scale(T* x, T factor) { x[threadIdx.x] *= factor; }
extern "C" __global__ void count(unsigned step) { total += step; }
extern "C" { __global__ void tell(int* out) { *out = total; } }
__global__ void mirror(const float* x, float* y) { y[threadIdx.x] = x[3 - threadIdx.x]; __threadfence(); }
__global__ void twin(int* x) { *x = 1; }
__global__ void twin(float* x) { *x = 2; }
"""
LLVM_IR = """
define ptx_kernel void @put(ptr %out, i32 %value) {
  store i32 %value, ptr %out
  ret void
}
"""
PTX = """
.version 8.0
.target sm_75
.address_size 64
.visible .entry put(.param .u64 out, .param .u32 value) {
  .reg .b64 %address;
  .reg .b32 %word;
  ld.param.u64 %address, [out];
  ld.param.u32 %word, [value];
  st.u32 [%address], %word;
  ret;
}
"""


@pytest.fixture
def program():
    return Program.from_cuda(SOURCE, instantiate=["scale<real>"])


@pytest.fixture(scope="module")
def in_worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result(timeout=300)


def put(kernel, value, device="cpu"):
    queue = kfuse.Queue(device)
    queue.launch(kernel, 1, 1, out := queue.zeros(1, np.int32), value)
    return out.item()


def count_and_tell(count, tell, device="cpu"):
    queue = kfuse.Queue(device)
    queue.launch(count, 1, 1, 2)
    queue.launch(tell, 1, 1, out := queue.zeros(1, np.int32))
    return out.item()


def scale_twice(scale, device="cpu"):
    """Return the result, the number of compilations, and the number of plans found ready."""
    before, queue = kfuse.stats(), kfuse.Queue(device)
    x = queue.array(np.arange(4, dtype=np.float32))
    with queue.fusion():
        queue.launch(scale, 1, 4, x, 2)
        queue.launch(scale, 1, 4, x, 3)
    after = kfuse.stats()
    return x.numpy().tolist(), after.compiles - before.compiles, after.plan_hits - before.plan_hits


def describe(program):
    kernels = {name: (each.symbol, each.parameters, each.max_threads) for name, each in program.kernels.items()}
    return kernels, program.log, program["scale<real>"].name


def report_of(program):
    queue = kfuse.Queue("sim")
    x, y = queue.zeros(4, np.float32), queue.zeros(4, np.float32)
    with queue.fusion() as region:
        for _ in range(70):  # enough for the history to fold
            queue.launch(program["mirror"], 1, 4, x, y)
            queue.launch(program["mirror"], 1, 4, y, x)
            queue.flush()
    return region.report, str(region.report), region.report.to_dict()


def test_a_program_keeps_its_names_parameters_and_log(program, in_worker):
    assert in_worker(describe, program) == describe(program)
    assert "mind the gap" in program.log
    assert [(each.name, each.spelling) for each in program["count"].parameters] == [("step", "unsigned int")]


def test_a_kernel_that_has_run_runs_in_a_worker(program, in_worker, device):
    assert scale_twice(program["scale<float>"], device)[0] == [0, 6, 12, 18]
    assert in_worker(scale_twice, program["scale<float>"], device)[0] == [0, 6, 12, 18]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Program.from_ptx(PTX),
        lambda: Program.from_llvm(LLVM_IR),
        lambda: Program.from_llvm(llvmlite.binding.parse_assembly(LLVM_IR).as_bitcode()),
    ],
    ids=["ptx", "llvm", "bitcode"],
)
def test_a_kernel_of_any_language_pickles_after_its_program_is_dropped(make, in_worker):
    kernel = make()["put"]
    gc.collect()
    assert in_worker(put, kernel, 7) == 7


def test_a_program_needs_neither_its_file_nor_its_includes(tmp_path, in_worker):
    (folder := tmp_path / "kernels").mkdir()
    (folder / "offset.h").write_text("#define OFFSET 100\n")
    (folder / "put.cu").write_text(
        '#include "offset.h"\nextern "C" { __global__ void put(int* p, unsigned v) { *p = v + OFFSET; } }'
    )
    stored = pickle.dumps(Program.from_file(folder / "put.cu")["put"])
    shutil.rmtree(folder)
    assert in_worker(load_and_put, stored, 7) == 107
    with pytest.raises(kfuse.LaunchError, match="unsigned int"):
        in_worker(load_and_put, stored, -7)


def load_and_put(stored, value):
    return put(pickle.loads(stored), value)


def load_and_count(*stored):
    return count_and_tell(*map(pickle.loads, stored))


def test_kernels_that_travel_apart_share_their_variables(program, in_worker):
    assert count_and_tell(program["count"], program["tell"]) == 42
    stored = pickle.dumps(program["count"]), pickle.dumps(program["tell"])
    assert [in_worker(load_and_count, *stored) for _ in range(2)] == [42, 44]


def test_programs_of_the_same_source_keep_their_variables_apart(program, in_worker):
    other = Program.from_cuda(SOURCE, instantiate=["scale<real>"])
    assert in_worker(count_and_tell, program["count"], other["tell"]) == 40


def test_a_worker_compiles_and_plans_once(program, in_worker):
    assert in_worker(scale_twice, program["scale<float>"])[2] == 0
    in_worker(gc.collect)
    assert in_worker(scale_twice, program["scale<float>"]) == ([0, 6, 12, 18], 0, 1)


def test_only_the_last_programs_to_be_unpickled_are_kept():
    stored = [pickle.dumps(Program.from_ptx(PTX)) for _ in range(50)]
    loaded = [weakref.ref(pickle.loads(each)) for each in stored]
    gc.collect()
    assert [each() is not None for each in loaded] == [False] * 18 + [True] * 32


def test_threads_that_unpickle_at_once_get_one_program():
    stored = pickle.dumps(Program.from_ptx(PTX))
    gc.collect()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(pickle.loads, [stored] * 16))) == 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_in_the_same_process_is_the_original(program, duplicate):
    for original in (program, program.kernels, *program.kernels.values()):
        assert duplicate(original) is original


def test_a_pickle_holds_no_class_and_one_name_of_kfuse(program):
    operations = pickletools.genops(pickle.dumps(program["count"], protocol=2, fix_imports=False))
    assert {name for code, name, _ in operations if code.name == "GLOBAL"} == {
        "kfuse _load_program",
        "_operator getitem",
    }


def test_a_stored_pickle_of_format_1_opens(device):
    """Never write this sample again: a new format gets a new one."""
    stored = pickle.loads((SAMPLES / "programs-1.pickle").read_bytes())
    cuda = stored["cuda"]
    assert scale_twice(cuda["scale<real>"], device)[0] == [0, 6, 12, 18]
    assert stored["count"] is cuda["count"]
    assert count_and_tell(stored["count"], cuda["tell"], device) == 42
    assert [(each.name, each.spelling) for each in cuda["count"].parameters] == [("step", "unsigned int")]
    assert "mind the gap" in cuda.log
    assert [put(stored[language]["put"], 7, device) for language in ("ptx", "llvm", "bitcode")] == [7, 7, 7]


def test_a_newer_format_asks_for_an_upgrade():
    class FromTheFuture:
        def __reduce__(self):
            return kfuse._load_program, ({"version": 1000},)

    with pytest.raises(kfuse.CompileError, match=r"newer kfuse, in format 1000.*upgrade"):
        pickle.loads(pickle.dumps(FromTheFuture()))


def test_a_compile_error_comes_back_whole(tmp_path, in_worker):
    (path := tmp_path / "bad.cu").write_text("\n\n__global__ void f() { missing(); }")
    with pytest.raises(kfuse.CompileError, match="does not compile") as caught:
        in_worker(Program.from_file, path)
    assert (caught.value.file, caught.value.line) == (str(path), 3)
    assert '"missing" is undefined' in caught.value.log


def test_every_error_keeps_its_class_and_message():
    for kind in (value for name, value in vars(kfuse.errors).items() if name.endswith("Error")):
        returned = pickle.loads(pickle.dumps(kind("the cause")))
        assert (type(returned), str(returned)) == (kind, "the cause")


def test_a_report_comes_back_whole(program, in_worker):
    report, text, plain = in_worker(report_of, program)
    assert (str(report), report.to_dict()) == (text, plain)
    assert report.launches == 140
    assert report.refusals[0].reason is kfuse.Reason.OPAQUE_KERNEL
