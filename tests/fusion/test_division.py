import itertools

import numpy as np
import pytest

import kfuse
from harness import cuda, each, fused, groups, ints, plane
from kfuse.frontends.normalize.floor_affine import FloorAffine
from kfuse.fusion.analysis.launches import footprint_of
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Address, Buffer, Launch

TYPES = {"int16": "short", "uint16": "unsigned short", "int32": "int", "uint32": "unsigned"}
TYPES |= {"int64": "long long", "uint64": "unsigned long long"}
DIVISORS = (3, 7, 8, 14, 100, 32767)

QUOTIENTS = "".join(
    f"KERNEL {dtype}(const {spelling}* a, {spelling}* b, int n) {{ ID; if (i >= n) return; {spelling} x = a[i];"
    + "".join(f"b[{row} * n + i] = x / ({spelling}){divisor};" for row, divisor in enumerate(DIVISORS))
    + "}\n"
    for dtype, spelling in TYPES.items()
)

INDICES = """
#define DECODE(W, H) int x = i % W, y = i / W % H, z = i / (W * H)
KERNEL constant(const int* a, int* b, int n) {
    ID; DECODE(100, 7);
    if (i < n) b[(z * 7 + y) * 100 + x] = a[i] + x - y * z;
}
KERNEL wide(const int* a, int* b, int n) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; DECODE(100, 7);
    if (i < n) b[(z * 7 + y) * 100 + x] = a[i] + x - y * z;
}
KERNEL peeled(const int* a, int* b, int n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x, z = i / 700, rest = i % 700, y = rest / 100, x = rest % 100;
    if (i < n) b[(z * 7 + y) * 100 + x] = a[i] + x - y * z;
}
KERNEL variable(const int* a, int* b, int w, int h, int n) {
    ID; DECODE(w, h);
    if (i < n) b[(z * h + y) * w + x] = a[i] + x - y * z;
}
KERNEL tiles(const int* a, int* b, int w, int h) { XY; if (x < w && y < h) b[y * w + x] = a[y * w + x] + y; }
KERNEL east(const int* a, int* b, int n) { ID; if (i < n) b[i / 100 * 100 + (i % 100 + 1) % 100] = a[i]; }
KERNEL from_east(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[i / 100 * 100 + (i % 100 + 1) % 100]; }
KERNEL west(const int* a, int* b, int w, int h) { XY; if (x < w && y < h) b[y * w + (x + 99) % 100] = a[y * w + x]; }
"""

SCALED = """
target triple = "nvptx64-nvidia-cuda"
define ptx_kernel void @scaled(ptr %a) {{
  %loaded = load i32, ptr %a
  %x = and i32 %loaded, {largest}
  %wide = zext i32 %x to i64
  %product = mul i64 %wide, {magic}
  %high = lshr i64 %product, {shift}
  %result = trunc i64 %high to i32
  store i32 %result, ptr %a
  ret void
}}
"""


def divisors_in(kernel):
    divisions = (each for each in kernel.body.module.entry.instructions() if each.opcode in ("udiv", "sdiv"))
    return {each.operands[1].value for each in divisions}


@pytest.mark.parametrize("dtype", TYPES)
def test_a_compilers_sequences_become_divisions(dtype):
    kernel, limits = cuda(QUOTIENTS)[dtype], np.iinfo(dtype)
    assert divisors_in(kernel) == set(DIVISORS) - (set() if limits.min else {8})
    edges = [edge + step for edge in (limits.min, 0, limits.max) for step in range(-200, 200)]
    numbers = [x for x in edges if limits.min <= x <= limits.max]
    with kfuse.Queue("cpu") as queue:
        out = queue.array(np.zeros((len(DIVISORS), len(numbers)), dtype))
        each(queue, kernel, len(numbers), queue.array(np.array(numbers, dtype)), out)
        assert out.numpy().tolist() == [[x // d if x >= 0 else -(-x // d) for x in numbers] for d in DIVISORS]


@pytest.mark.parametrize(
    ("magic", "shift", "largest", "divisors"),
    [
        (0xAAAAAAAB, 33, 2**32 - 1, {3}),
        (0xAAAAAAAA, 33, 2**32 - 1, set()),  # too low at 3
        (0xAAAAAAAC, 33, 2**32 - 1, set()),  # too high for large numbers only
        (0x92492493, 34, 2**32 - 1, set()),
        (0x92492493, 34, 2**31 - 1, {7}),  # the same multiplier, where it is enough
        (0x1AAAAAAAB, 34, 2**32 - 1, set()),  # the product wraps
    ],
)
def test_a_multiplier_must_be_exact_for_every_input(magic, shift, largest, divisors):
    kernel = kfuse.Program.from_llvm(SCALED.format(magic=magic, shift=shift, largest=largest))["scaled"]
    assert divisors_in(kernel) == divisors


def test_the_ends_of_the_steps_settle_equality():
    ranges = [(1, 9), (1, 40), (3, 22), (-30, -1)]
    for slope, offset, width, (low, high) in itertools.product(range(1, 20), range(0, 64, 3), range(2, 9), ranges):
        stairs, quotient = FloorAffine(slope, offset, 32), FloorAffine(1, width - 1 if low < 0 else 0, width)
        assert stairs.equals(quotient, low, high) == all(stairs(x) == quotient(x) for x in range(low, high + 1))


@pytest.mark.parametrize("name", ["constant", "wide", "peeled"])
def test_a_decoded_index_is_linear_in_a_large_launch(name):
    n = 2**26
    inputs = (Address(Buffer(0), 0), Address(Buffer(1), 0), n)
    footprint = footprint_of(Launch(cuda(INDICES)[name], (n // 256, 1, 1), (256, 1, 1), 0, inputs))
    assert [sets.as_linear(access.offset) for access in footprint.accesses] == [((4,), 0)] * 2


@pytest.mark.parametrize("name", ["constant", "wide", "peeled", "variable"])
def test_a_flat_kernel_fuses_with_a_tiled_one(queue, name):
    program, extents = cuda(INDICES), (100, 7) if name == "variable" else ()

    def script(a, b):
        between = queue.empty(2100, np.int32)
        each(queue, program[name], 2100, a, between, *extents)
        plane(queue, program["tiles"], 100, 21, between, b)

    result = fused(queue, script, a=ints(2100), b=ints(2100))
    assert (groups(result), result.report.eliminated_bytes) == ([[0, 1]], result.a.nbytes)


def test_periodic_indices_fuse(queue):
    program = cuda(INDICES)

    def script(a, b):
        first, second = queue.empty(2100, np.int32), queue.empty(2100, np.int32)
        plane(queue, program["west"], 100, 21, a, first)
        each(queue, program["east"], 2100, first, second)
        each(queue, program["from_east"], 2100, second, b)

    result = fused(queue, script, a=ints(2100), b=ints(2100))
    assert (groups(result), result.report.eliminated_bytes) == ([[0, 1, 2]], 2 * result.a.nbytes)
