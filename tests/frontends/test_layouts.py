import collections
import ctypes
import gc
import pickle
import weakref

import numpy as np
import pytest

import kfuse
from kfuse import Program
from kfuse.frontends.kernel import Kind
from kfuse.frontends.layouts import place_fields


class Pointer:
    _pointer = None


SOURCE = """
#include <cuda_fp16.h>
struct Empty {};
struct Base { char tag; static const int unused = 1; };
struct Second { double weight; };
enum class Mode : short { on };
typedef unsigned count_t;
template <class T, int N> struct Wrapper { T items[N]; };
template <class T> class View : public Empty, public Base, public Second {
 public:
  __device__ View() {}
  const T* __restrict__ data;
  int shape[2][2];
  Mode mode;
  bool flag;
  __half half;
  float2 pair;
  alignas(32) count_t count;
  Wrapper<long long, 2> wrapped;
  Empty nothing;
  unsigned char last;
};
#define AT(field) *out++ = (const char*)&v.field - (const char*)&v;
template <class T> __global__ void offsets(int* out, View<T> v) {
  AT(tag) AT(weight) AT(data) AT(shape[0][0]) AT(shape[0][1]) AT(shape[1][0]) AT(shape[1][1]) AT(mode) AT(flag) AT(half)
  AT(pair.x) AT(pair.y) AT(count) AT(wrapped.items[0]) AT(wrapped.items[1]) AT(last)
}
struct Line { float slope; double intercept; };
struct Span { float* data; int n; };
struct Mixed { int n; union { int i; float f; } either; };
struct Bits { int low : 3; };
struct Virtual { virtual __device__ void f() {} int n; };
extern "C" __global__ void line(Line l, Mode mode, int n, float* p) {}
namespace space { static __global__ void span(int, const __grid_constant__ Span s) {} }
__global__ void odd(Mixed m, Bits b, Virtual v) {}
__global__ void twin(Line a) {}
__global__ void twin(Span a) {}
"""
VIEW = (1, 2.0, Pointer(), ((1, 2), (3, 4)), 0, True, 0.5, (1.0, 2.0), 7, (8, 9), (), 3)
SPAN = "struct Span { float* data; int n; };"


@pytest.fixture(scope="module")
def program():
    return Program.from_cuda(SOURCE, instantiate=["offsets<float>"])


def placed(kernel, value, argument=0):
    return [(offset, each.kind, each.size) for offset, each in place_fields(kernel, argument, value)]


def ptx_kernel(parameter, symbol="k"):
    return Program.from_ptx(f".version 8.0\n.target sm_75\n.entry {symbol}(.param {parameter}) {{ ret; }}")[symbol]


def llvm_kernel(parameter):
    return Program.from_llvm(f"define ptx_kernel void @k({parameter} %s) {{\n ret void\n}}")["k"]


def test_fields_lie_where_the_compiled_kernel_finds_them(program):
    kernel, queue = program["offsets<float>"], kfuse.Queue("cpu")
    fields = place_fields(kernel, 1, VIEW)
    out = queue.zeros(len(fields), np.int32)
    queue.launch(kernel, 1, 1, out, np.zeros(kernel.parameters[1].size, np.uint8))
    assert [field.offset for field in fields] == out.numpy().tolist()
    described = {each.name: (each.kind, each.size, each.spelling) for _, each in fields}
    assert described["v.data"] == (Kind.POINTER, 8, "float const*")
    assert described["v.shape[1][0]"] == (Kind.SIGNED, 4, "int")
    assert described["v.mode"] == (Kind.INTEGER, 2, "Mode")
    assert described["v.flag"] == (Kind.BOOL, 1, "bool")
    assert described["v.half"] == (Kind.FLOAT, 2, "__half")
    assert described["v.count"] == (Kind.UNSIGNED, 4, "unsigned int")
    assert described["v.wrapped.items[1]"] == (Kind.SIGNED, 8, "long long")


def test_a_wrapper_may_have_parentheses_of_its_own(program):
    kernel = program["offsets<float>"]
    assert place_fields(kernel, 1, (*VIEW[:9], ((8, 9),), *VIEW[10:])) == place_fields(kernel, 1, VIEW)


def test_a_record_stands_for_a_whole_member(program):
    value = (*VIEW[:3], np.zeros((2, 2), np.int32), *VIEW[4:7], np.complex64(1j), *VIEW[8:])
    fields = place_fields(program["offsets<float>"], 1, value)
    whole = [(each.name, each.size) for _, each in fields if each.kind is Kind.STRUCT]
    assert whole == [("v.shape", 16), ("v.pair", 8)]
    assert placed(program["odd"], (1, np.zeros(1, np.float32))) == [(0, Kind.SIGNED, 4), (4, Kind.STRUCT, 4)]


def test_every_sort_of_kernel_has_its_declaration(program):
    span = [(0, Kind.POINTER, 8), (8, Kind.SIGNED, 4)]
    named = collections.namedtuple("Span", "data n")
    assert placed(program["space::span"], named(None, 1), 1) == placed(program["twin(Span)"], (None, 1)) == span
    line = [(0, Kind.FLOAT, 4), (8, Kind.FLOAT, 8)]
    assert placed(program["line"], (1.0, np.float32(2))) == placed(program["twin(Line)"], (1.0, 2.0)) == line


@pytest.mark.parametrize(
    ("name", "argument", "value", "message"),
    [
        ("line", 0, (1, 2), r"l\.slope \(float\) takes a float.* int"),
        ("line", 0, (1.0, np.array(2)), r"l\.intercept \(double\) takes a float"),
        ("line", 0, (1.0,), r"l has 2 fields \{float slope; double intercept;\}, and was given 1"),
        ("line", 0, ((1.0,), 2.0), r"l\.slope .* tuple"),
        ("space::span", 1, (3, Pointer()), r"s\.data \(float\*\) takes an array"),
        ("space::span", 1, (np.zeros(3), 3), r"s\.data \(float\*\) takes an array"),
        ("space::span", 1, (None, 1.5), r"s\.n \(int\) takes an integer"),
        ("space::span", 1, (None, None), r"s\.n \(int\) takes an integer"),
        ("offsets<float>", 1, (*VIEW[:3], ((1, 2), (3,)), *VIEW[4:]), r"v\.shape\[1\] \(int\[2\]\) has 2 elements"),
        ("offsets<float>", 1, (*VIEW[:3], [1, 2], *VIEW[4:]), r"v\.shape \(int\[2\]\[2\]\) takes a tuple"),
        ("odd", 0, (1, (2,)), r"m\.either \(union\) is a union, so pass it as a NumPy record of 4 bytes"),
        ("odd", 1, (1,), "has the bit-field low"),
        ("odd", 2, (None, 1), "has virtual functions"),
    ],
)
def test_a_wrong_tuple_names_the_field_and_offers_a_record(program, name, argument, value, message):
    size = program[name].parameters[argument].size
    with pytest.raises(ValueError, match=rf"{message}.*a NumPy record of {size} bytes$"):
        place_fields(program[name], argument, value)


@pytest.mark.parametrize("argument", [1, 2, 3])
def test_a_scalar_takes_no_tuple(program, argument):
    with pytest.raises(ValueError, match="is not a struct"):
        place_fields(program["line"], argument, (1,))


@pytest.mark.parametrize("options", [["-G"], ["--device-debug"], ["-lineinfo"], ["--use_fast_math", "-dopt=on"]])
def test_the_users_options_do_not_hide_the_declaration(options):
    kernel = Program.from_cuda(SPAN + "__global__ void k(Span s) {}", options=options)["k"]
    assert placed(kernel, (None, 1)) == [(0, Kind.POINTER, 8), (8, Kind.SIGNED, 4)]


@pytest.mark.parametrize("now", [None, "struct Span { int n; float* data; };"], ids=["deleted", "edited"])
def test_a_header_that_has_changed_is_not_believed(tmp_path, now):
    (header := tmp_path / "span.h").write_text(SPAN)
    (tmp_path / "k.cu").write_text('#include "span.h"\n__global__ void k(Span s) { s.data[s.n] = 1; }')
    kernel = Program.from_file(tmp_path / "k.cu")["k"]
    header.write_text(now) if now else header.unlink()
    assert placed(kernel, (None, np.int32(1))) == [(0, Kind.POINTER, 8), (8, Kind.SIGNED, 4)]
    with pytest.raises(ValueError, match="not declared"):
        place_fields(kernel, 0, (1, None))


def test_a_dropped_program_is_freed_and_an_unpickled_one_goes_by_the_rules_of_c():
    program = Program.from_cuda(SPAN + "__global__ void k(Span s) {}")
    twin, stored, alive = program["k"]._twin, pickle.dumps(program["k"]), weakref.ref(program)
    del program
    gc.collect()
    assert alive() is None
    assert placed(twin, (None, 1)) == placed(pickle.loads(stored), (None, np.int32(1)))
    with pytest.raises(ValueError, match=r"size of s\[1\] is unknown.*np\.int32\(n\).*record of 16 bytes$"):
        place_fields(pickle.loads(stored), 0, (None, 1))


@pytest.mark.parametrize("parameter", ["{0}", "ptr byval({0})"])
def test_llvm_ir_declares_its_types(parameter):
    kernel = llvm_kernel(parameter.format("{ i8, ptr, [2 x half], <{ i8, i32 }>, <2 x float> }"))
    fields = placed(kernel, (1, None, (1.0, 2.0), (3, 4), (5.0, 6.0)))
    assert [offset for offset, _, _ in fields] == [0, 8, 16, 18, 20, 21, 32, 36]
    assert fields[1:3] == [(8, Kind.POINTER, 8), (16, Kind.FLOAT, 2)]
    with pytest.raises(ValueError, match=r"s\.2\[0\] \(half\) takes a float"):
        place_fields(kernel, 0, (1, None, (1, 2), (3, 4), (5.0, 6.0)))


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_short), ("b", ctypes.c_int))


@pytest.mark.parametrize(
    "make", [lambda: ptx_kernel(".align 8 .b8 s[56]"), lambda: llvm_kernel("ptr byval([56 x i8]) align 8")]
)
def test_undeclared_fields_lie_by_the_rules_of_c(make):
    record = np.zeros((), [("x", "f8")])
    value = (np.bool_(1), (np.int16(1), Pointer()), np.uint8(2), Pair(), record, np.float32(1))
    assert [offset for offset, _, _ in placed(make(), value)] == [0, 8, 16, 24, 28, 40, 48]
    with pytest.raises(ValueError, match=r"take 48 bytes, not 56.*record of 56 bytes$"):
        place_fields(make(), 0, value[:-1])
    with pytest.raises(ValueError, match=r"s\[1\] has no declared type.*ndarray"):
        place_fields(make(), 0, (None, np.zeros(6)))


def test_a_plain_number_is_taken_only_if_one_size_fits():
    kernel = ptx_kernel(".align 8 .b8 s[16]")
    assert placed(kernel, (np.int32(1), 2.0)) == [(0, Kind.SIGNED, 4), (8, Kind.FLOAT, 8)]
    for value in ((None, 1), (1, 2), (1,) * 40):
        with pytest.raises(ValueError, match=r"np\.int32\(n\)"):
            place_fields(kernel, 0, value)
    with pytest.raises(ValueError, match=r"np\.float32\(x\)"):
        place_fields(kernel, 0, (None, 1.0))


def test_a_small_struct_may_be_declared_as_bits():
    assert placed(ptx_kernel(".b64 s", "_Z1k6Handle"), (Pointer(),)) == [(0, Kind.POINTER, 8)]
    assert placed(ptx_kernel(".b32 s", "_Z1k5Scale"), (1.0,)) == [(0, Kind.FLOAT, 4)]
    with pytest.raises(ValueError, match="is not a struct"):
        place_fields(ptx_kernel(".b64 s"), 0, (Pointer(),))


def test_declared_types_come_back_from_the_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("KFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("KFUSE_CACHE_MB")

    def fields():
        view = Program.from_cuda(SOURCE, instantiate=["offsets<float>"])["offsets<float>"]
        return place_fields(view, 1, VIEW), place_fields(llvm_kernel("{ ptr, [1 x i32] }"), 0, (None, (1,)))

    first = fields()
    monkeypatch.setattr("kfuse.frontends.cuda.source.compile_unit", None)
    monkeypatch.setattr("kfuse.frontends.cuda.source.parameter_types", None)
    monkeypatch.setattr("kfuse.frontends.program.LlvmSource", None)
    assert fields() == first
