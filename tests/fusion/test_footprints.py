"""Footprints against the accesses that sim records."""

import dataclasses

import numpy as np
import pytest

import check
import kfuse
from compiling import kernel_text
from footprints import audited
from harness import cuda, ints
from hazards import HAZARDS
from kfuse.fusion import accesses
from kfuse.fusion.analysis.footprint import analyze
from kfuse.fusion.analysis.grid import Grid
from kfuse.fusion.analysis.summary import summary_of
from kfuse.fusion.isl import sets
from workloads import WORKLOADS

CASES = WORKLOADS | HAZARDS
SIZE, MIDDLE = 1 << 14, 1 << 13

EXACT = {
    "guard": "if (i < n) y[i] = x[i + a];",
    "reversed": "if (i < n) y[n - 1 - i] = x[-i];",
    "unsigned guard": "if ((unsigned)(i - a) < (unsigned)n) y[i] = x[i];",
    "byte wraps": "y[i] = x[(unsigned char)(i * 3 + a)];",
    "signed division": "y[i] = x[(i - n) / 7] + x[(i - n) % 5 + 100];",
    "division by an argument": "y[i] = x[(i - 20) / a] + x[(i - 20) % a];",
    "shifts": "y[i] = x[(i - n) >> 2] + x[(i & 15) << 3];",
    "masks": "y[i] = x[i & ~3] + x[i | 1];",
    "clamps": "y[i] = x[max(0, min(n - 1, i + a))] + x[abs(i - n)];",
    "periodic": "if (i < n) y[i] = x[(i + n - 1) % n];",
    "ids apart": "y[threadIdx.x * gridDim.x + blockIdx.x] = x[blockIdx.x];",
    "grid stride": "for (int j = i; j < 9 * n; j += blockDim.x * gridDim.x) y[j] = x[j];",
    "counting down": "for (int j = i % 5; j >= 0; j--) y[i * 5 + j] = x[j + a];",
    "triangle": "for (int j = 0; j < i % 4; j++) for (int k = j; k < 3; k++) y[i * 16 + j * 4 + k] = x[k];",
    "break": "for (int j = 0; j < 9; j++) { if (i + j >= n) break; y[i * 9 + j] = x[j]; }",
    "pointer walk": "int* p = y + i * 4; for (const int* q = x + a; q != x + a + 4; q++) *p++ = *q;",
    "after a loop": "int j = i; while (j < n) j += 7; y[i] = x[j];",
    "unrolled": '_Pragma("unroll 4") for (int j = i; j < 9 * n; j += blockDim.x * gridDim.x) y[j] = x[j];',
    "unrolled sum": 'int s = 0; _Pragma("unroll 4") for (int j = 0; j < n % 16; j++) s += x[i * 16 + j]; y[i] = s;',
    "table": "const int d[5] = {0, 3, -7, 1, 12}; for (int k = 0; k < 5; k++) y[i * 5 + k] = x[i + d[k]];",
    "other types": "((char*)y)[i] = ((const short*)x)[i + a] + ((const int4*)x)[i].y;",
    "atomic": "if (i < n) atomicAdd(y + i % 3, x[i]);",
    "both arms": "if (x[i] > 0) y[i] = 1; else y[i] = x[i] * x[i];",
    "barrier": "__shared__ int s[64]; s[threadIdx.x] = x[i]; __syncthreads(); if (!threadIdx.x) y[blockIdx.x] = s[1];",
}
INEXACT = {
    "signed byte wraps": "y[i] = x[(signed char)(i + a)];",
    "short wraps": "y[i] = x[(short)(i * 1000 + a) / 16];",
    "word wraps": "y[i] = x[(i * 0x4000000u + a) >> 24];",
    "gather": "y[i] = x[x[i]];",
    "guard on data": "if (x[i] & 1) y[i] = 1;",
    "trips from data": "for (int j = 0; j < (x[i] & 7); j++) y[i * 8 + j] = x[j];",
    "break on data": "for (int j = 0; j < 6; j++) { if (x[i + j] > 500) break; y[i * 6 + j] = j; }",
    "return on data": "for (int j = 0; j < 6; j++) if (x[i + j] > 500) return; y[i] = 1;",
    "square": "y[i] = x[i * i % 1000];",
    "exclusive or": "y[i] = x[i ^ a];",
    "halving": "for (int s = 32; s > 0; s >>= 1) if (threadIdx.x < s) y[i * 40 + s] = x[i + s];",
    "byte counter": "for (unsigned char j = 250 + i % 4; j != 3; j++) y[i] += x[j];",
    "either array": "(x[i] > 0 ? y : y + 4000)[i] = *(i & 1 ? x : y - 1);",
    "bit counts": "y[i] = x[__popc(i)] + x[__clz(i + a)] + x[__ffs(n)];",
    "switch": "switch ((i + a) % 4) { case 0: y[i] = 1; case 1: y[i + 200] = x[i]; break; case -1: y[-i] = 2; }",
    "high product": "y[i] = x[__umulhi(i * 0x1000000u, 77)] + x[__mul24(i, a)];",
    "float index": "y[i] = x[(int)(i * 0.37f)];",
    "bulk": "if (i < n) memcpy(y + 8 * i, x + i, 4 * (n & 7));",
}


def audit_of(kernel, launches):
    with kfuse.Queue("sim") as queue, audited() as audit:
        x, y = queue.array(ints(SIZE)), queue.zeros(SIZE, np.int32)
        for grid, block, a, n in launches:
            queue.launch(kernel, grid, block, x[MIDDLE:], y[MIDDLE:], a, n)
    return audit


def kernel_of(body):
    return cuda(f"KERNEL k(const int* x, int* y, int a, int n) {{ ID; {body} }}")["k"]


@pytest.mark.parametrize("name", CASES)
def test_workloads_and_hazards(name):
    with audited() as audit:
        check.run(CASES[name](np.random.default_rng(0), 300), "sim", fused=False)
    assert audit.launches > 0


@pytest.mark.parametrize("name", EXACT | INEXACT)
def test_awkward_kernels(name):
    audit = audit_of(kernel_of((EXACT | INEXACT)[name]), [(3, 32, 5, 77), (2, 50, -3, 61), (1, 1, 1, 1), (5, 7, 9, 30)])
    assert audit.launches == 4
    assert name in INEXACT or audit.exact == 4


def test_three_axes():
    body = """int j = blockIdx.y * blockDim.y + threadIdx.y, k = blockIdx.z * blockDim.z + threadIdx.z;
        if (i < n && j > 0) y[(k * 6 + j) * n + i] = x[(k * 6 + j - 1) * n + i + a] + x[threadIdx.z];"""
    assert audit_of(kernel_of(body), [((2, 3, 2), (4, 2, 3), 1, 7), ((1, 6, 1), (8, 1, 2), -1, 8)]).exact == 2


def test_numba_kernels():
    numba_cuda = pytest.importorskip("numba.cuda")

    @numba_cuda.jit
    def wrap_around(x, y):
        i, j = numba_cuda.grid(2)
        if i < y.shape[0] and j < y.shape[1]:
            y[i, j] = x[i - 1, j - 2] + x[(i + 1) % x.shape[0], (j - 3) // 2]

    @numba_cuda.jit
    def rows(x, y):
        for i in range(numba_cuda.grid(1), y.shape[0], numba_cuda.gridsize(1)):
            for j in range(y.shape[1] - 1, -1, -2):
                y[i, j] = x[i, -j]

    with kfuse.Queue("sim") as queue, audited() as audit:
        x, y = queue.array(ints(20, 20)), queue.zeros((20, 20), np.int32)
        for source, target in ((x, y), (x.T, y[::-1]), (x[1::2, ::-2], y[3:12, 4:11])):
            queue.launch(wrap_around, (3, 5), (8, 4), source, target)
            queue.launch(rows, 2, 3, source, target)
        queue.copy(y[::2, 1:], x[10:, :-1])
        queue.fill(y[::-3], 4)
    assert audit.launches == audit.exact == 8


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda access: {"offset": sets.plus(access.offset, 4)}, "is certain, but did not happen"),
        (lambda access: {"may": sets.box([(0, 5)]), "must": sets.box([(0, 5)])}, "is outside the footprint"),
        (lambda access: {"must": sets.box([(0, 7)])}, "is certain, but did not happen"),
    ],
)
def test_a_wrong_footprint_is_caught(monkeypatch, change, complaint):
    def wrong_accesses(launch):
        right = accesses.accesses_of(launch)
        return [dataclasses.replace(x, pattern=dataclasses.replace(x.pattern, **change(x.pattern))) for x in right]

    monkeypatch.setattr("footprints.accesses_of", wrong_accesses)
    with pytest.raises(AssertionError, match=complaint):
        audit_of(kernel_of(EXACT["guard"]), [(1, 8, 0, 7)])


def test_hundreds_of_conditional_stores_stay_within_the_budget():
    many = kfuse.Program.from_llvm(kernel_text("llvm", "many", 500))["many"]
    with sets.LOCK:
        footprint = analyze(summary_of(many), Grid((1, 1, 1), (32, 1, 1)), (1, 1, None))
    assert len(footprint.accesses) == 1000
