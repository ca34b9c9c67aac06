"""Packs cases into a PTX kernel, and runs it: through kfuse, or straight on the driver."""

import ctypes
import re
import string
from dataclasses import dataclass

import numpy as np
from cuda.bindings import driver as cu

import kfuse
from backends.hardware.values import ROWS, column, width
from kfuse.backends.cuda.driver import Context
from kfuse.frontends.ptx.instructions.rules import form_of

BLOCK, SCRATCH_BYTES = 128, 16


@dataclass(frozen=True)
class Case:
    """A few instructions that compute `d` from `$a`, `$b`, `$c` and `$e`. `_KERNEL` declares what else they may use."""

    mnemonic: str
    code: str
    result: str
    operands: tuple[str, ...]

    def __str__(self):
        return f"{self.code} ({self.result} from {' '.join(self.operands)})"


def expand(patterns):
    """Return the words of `patterns`, with braces expanded as a shell does."""
    words = []
    for word in patterns.split():
        if braces := re.search(r"{([^{}]*)}", word):
            words += expand(" ".join(word.replace(braces[0], each, 1) for each in braces[1].split(",")))
        else:
            words.append(word)
    return list(dict.fromkeys(words))


def cases(mnemonics, signature, code=None):
    """Return a case for each mnemonic, which `code` calls `$op`.

    `signature` has the kinds of the result and the operands: `T` is the mnemonic's first type, `S` its last, and `W`
    the first in twice the width. In `code`, `$B` is the type of `S`'s bits.
    """
    found = []
    for mnemonic in expand(mnemonics):
        types, names, bits = form_of(mnemonic).types, {}, ""
        if types:
            names, bits = {"T": types[0].name, "S": types[-1].name, "W": types[0].doubled.name}, f"b{types[-1].bits}"
        result, *operands = (names.get(kind, kind) for kind in signature.split())
        plain = f"$op d, {', '.join(f'${name}' for name in 'abce'[: len(operands)])};"
        text = string.Template(code or plain).safe_substitute(op=mnemonic, B=bits)
        found.append(Case(mnemonic, text, result, tuple(operands)))
    return found


_KERNEL = string.Template(f"""
.version 8.8
.target sm_90
.address_size 64
.const .align 16 .b32 constants[4] = {{0x80ff7f01, 0x7fc00000, 0x00000001, 0xfff00000}};
.func (.param .b32 difference) subtract(.param .b32 left, .param .b32 right) {{
  .reg .b32 x, y;
  ld.param.b32 x, [left]; ld.param.b32 y, [right]; sub.s32 x, x, y; st.param.b32 [difference], x;
  ret;
}}
.visible .entry check(.param .u64 operands, .param .u64 results, .param .u64 scratch) {{
  .shared .align 16 .b8 tile[{BLOCK * SCRATCH_BYTES}];
  .local .align 16 .b8 own[{SCRATCH_BYTES}];
  .reg .b64 %first, %in, %out, %global, %shared, %local, z;
  .reg .b32 %row, %thread, t, u;
  .reg .b16 h;
  .reg .pred p, q;
  mov.u32 %thread, %tid.x; mov.u32 %row, %ctaid.x; mad.lo.u32 %row, %row, {BLOCK}, %thread;
  ld.param.u64 z, [operands]; cvta.to.global.u64 %first, z; mad.wide.u32 %in, %row, 8, %first;
  ld.param.u64 z, [results]; cvta.to.global.u64 z, z; mad.wide.u32 %out, %row, 8, z;
  ld.param.u64 z, [scratch]; cvta.to.global.u64 z, z; mad.wide.u32 %global, %row, {SCRATCH_BYTES}, z;
  mov.u64 z, tile; mad.wide.u32 %shared, %thread, {SCRATCH_BYTES}, z;
  mov.u64 %local, own;
  $body
  ret;
}}
""")


def _columns(group):
    return sorted({(kind, position) for case in group for position, kind in enumerate(case.operands)})


def ptx_of(group):
    lines = []
    for number, (kind, position) in enumerate(_columns(group)):
        name, place = f"%{kind}_{position}", f"[%in+{8 * ROWS * number}]"
        if kind == "pred":
            lines.append(f".reg .pred {name}; ld.global.b32 t, {place}; setp.ne.b32 {name}, t, 0;")
        else:
            lines.append(f".reg .b{width(kind)} {name}; ld.global.b{width(kind)} {name}, {place};")
    for number, case in enumerate(group):
        names = {"abce"[position]: f"%{kind}_{position}" for position, kind in enumerate(case.operands)}
        code, place = string.Template(case.code).substitute(names), f"[%out+{8 * ROWS * number}]"
        if case.result == "pred":
            lines.append(f"{{ .reg .pred d; {code} selp.b32 t, 1, 0, d; st.global.b32 {place}, t; }}")
        else:
            bits = f"b{width(case.result)}"
            lines.append(f"{{ .reg .{bits} d; {code} st.global.{bits} {place}, d; }}")
    return _KERNEL.substitute(body="\n  ".join(lines))


def _arguments(group):
    operands = np.array([column(*each) for each in _columns(group)])
    return operands, np.zeros((len(group), ROWS), np.uint64), np.zeros((ROWS, SCRATCH_BYTES), np.uint8)


def lifted(group):
    kernel = kfuse.Program.from_ptx(ptx_of(group))["check"]
    assert kernel.body  # or a GPU would fall back on the original
    return kernel


def run_lifted(group, kernel, device):
    """Return the bits of each case's results."""
    with kfuse.Queue(device) as queue:
        arrays = [queue.array(argument) for argument in _arguments(group)]
        queue.launch(kernel, ROWS // BLOCK, BLOCK, *arrays)
        return arrays[1].numpy()


def run_original(group):
    """Return the same from the GPU, with none of kfuse's compiler in between."""
    cu.cuInit(0)
    context, arrays = Context(0), _arguments(group)

    def call(function, *arguments):
        return context.call(f"run {function.__name__}", function, *arguments)

    module = call(cu.cuModuleLoadData, ptx_of(group).encode() + b"\0")
    function = call(cu.cuModuleGetFunction, module, b"check")
    addresses = [int(call(cu.cuMemAlloc, array.nbytes)) for array in arrays]
    for address, array in zip(addresses, arrays, strict=True):
        call(cu.cuMemcpyHtoD, address, array.ctypes.data, array.nbytes)
    packed, size = (ctypes.c_size_t * 3)(*addresses), ctypes.c_size_t(24)
    extra = (ctypes.c_size_t * 5)(1, ctypes.addressof(packed), 2, ctypes.addressof(size), 0)
    call(cu.cuLaunchKernel, function, ROWS // BLOCK, 1, 1, BLOCK, 1, 1, 0, cu.CUstream(0), 0, ctypes.addressof(extra))
    call(cu.cuCtxSynchronize)
    call(cu.cuMemcpyDtoH, arrays[1].ctypes.data, addresses[1], arrays[1].nbytes)
    for address in addresses:
        call(cu.cuMemFree, address)
    call(cu.cuModuleUnload, module)
    return arrays[1]
