"""The PTX instruction table against the hardware. The truth is the original PTX, loaded by the driver."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

import kfuse
from backends.hardware.cases import GROUPS
from backends.hardware.comparison import key, load, mismatches, save, wrong_rows
from backends.hardware.kernels import cases, lifted, ptx_of, run_lifted, run_original
from backends.hardware.values import column, decoded
from kfuse.backends.nvptx import codegen
from kfuse.frontends.ptx.instructions.rules import form_of
from kfuse.frontends.ptx.instructions.table import TABLE

FOLDER = os.environ.get("KFUSE_HARDWARE_RESULTS")
"""Where a run with a GPU saves the hardware's results, and one without finds them."""

NEWER_TYPES = {"f32x2", "e2m3x2", "e3m2x2", "ue8m0x2"}  # they came with sm_100
NO_SUCH_FORM = {  # a rule lists these, but the assembler refuses them
    "_move": {"f16", "bf16", "f16x2", "bf16x2"},
    "_set": {"bf16"},  # with `.ftz`
    "_other_conversion": {"b8", "b16", "b32", "b64", "b128", "s16x2", "u16x2"},
    "_convert_address": {"u32"},
}


def fail_on(problems):
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GROUPS)
def test_kfuse_computes_what_the_hardware_does(name):
    group = GROUPS[name]
    expected = run_original(group)
    if FOLDER:
        save(Path(FOLDER, f"{name}.npz.xz"), group, expected)
    kernel, problems = lifted(group), []
    for device in ("cuda", "cpu"):
        try:
            actual = run_lifted(group, kernel, device)
        except kfuse.Error as error:  # the other device still has its say
            problems.append(f"{device}: {error}")
        else:
            problems += mismatches(device, group, actual, expected, emulated=device == "cpu")
    if FOLDER and problems:
        Path(FOLDER, f"{name}.txt").write_text("\n".join(problems) + "\n")
    fail_on(problems)


@functools.cache
def saved_results():
    return load(Path(FOLDER or Path(__file__).parent / "hardware" / "h200"))


@pytest.mark.parametrize("name", GROUPS)
def test_cpu_computes_the_saved_results(name):
    group, saved = GROUPS[name], saved_results()
    actual = run_lifted(group, lifted(group), "cpu")
    expected = [saved.get(key(case), ours) for case, ours in zip(group, actual, strict=True)]
    unknown = [f"no saved result for {case}" for case in group if key(case) not in saved]
    fail_on(mismatches("cpu", group, actual, expected, emulated=True) + unknown)


@pytest.mark.slow
@pytest.mark.parametrize("name", GROUPS)
def test_cases_assemble_and_the_hosts_agree(name):
    group = GROUPS[name]
    codegen.assemble(ptx_of(group), "check", "sm_90")
    kernel = lifted(group)
    codegen.build(kernel.body.listing, "sm_90")
    expected, actual = (run_lifted(group, kernel, device) for device in ("cpu", "sim"))
    assert expected.any()
    fail_on(mismatches("sim", group, actual, expected))


def on_cpu(*group):
    return run_lifted(group, lifted(group), "cpu")


def test_the_carry_flag_is_set_by_a_subtraction_that_does_not_borrow():
    after_subtracting, after_adding = on_cpu(
        *cases("addc.u32", "T T T", "sub.cc.u32 t, $a, $b; $op d, 0, 0;"),
        *cases("subc.u32", "T T T", "add.cc.u32 t, $a, $b; $op d, 1, 0;"),
    )
    a, b = column("u32", 0), column("u32", 1)
    np.testing.assert_array_equal(after_subtracting, a >= b)
    np.testing.assert_array_equal(after_adding, (a + b) >> 32)


def test_a_rounding_mode_reaches_no_other_instruction():
    group = cases("{add,div}.{rn,rz,rm,rp}.f64", "T T T")
    assert mismatches("cpu", group, on_cpu(*group), [on_cpu(case)[0] for case in group]) == []


@pytest.mark.parametrize("kind", ["bf16", "bf16x2"])
def test_an_atomic_sum_of_bfloats_is_their_sum(kind):
    code = "st.global.$B [%global], $a; $op [%global], $b; ld.global.$B d, [%global];"
    group = cases(f"red.global.add.noftz.{kind}", "T T T", code) + cases(f"add.rn.{kind}", "T T T")
    assert wrong_rows(group[0], *on_cpu(*group), emulated=False).size == 0


@pytest.mark.parametrize(("name", "fraction_bits", "bias", "finite"), [("e4m3", 3, 7, 127), ("e5m2", 2, 15, 124)])
def test_8_bit_floats_are_the_nearest_finite_ones(name, fraction_bits, bias, finite):
    exponent, fraction = np.divmod(np.arange(finite), 1 << fraction_bits)
    sizes = (fraction / 2**fraction_bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    narrowed, widened = on_cpu(
        *cases(f"cvt.rn.satfinite.{name}x2.f32", "T S S"), *cases(f"cvt.rn.f16x2.{name}x2", "T S")
    )
    np.testing.assert_array_equal(decoded(widened, "f16")[[range(finite), range(128, 128 + finite)]], [sizes, -sizes])
    assert np.isnan(decoded(widened, "f16")[127])
    for x, code in zip(decoded(column("f32", 0), "f32"), (narrowed >> 8).tolist(), strict=True):
        nearest = min(range(finite), key=lambda each: (abs(sizes[each] - min(abs(x), sizes[-1])), each % 2))
        assert code == (0x7F if np.isnan(x) else nearest + 128 * np.signbit(x))


def test_every_rule_has_a_case_for_each_opcode():
    forms = {form_of(case.mnemonic) for group in GROUPS.values() for case in group}
    chosen = {(next(rule for rule in TABLE if rule.matches(form)), form.opcode) for form in forms}
    missing = [(rule.lift.__name__, each) for rule in TABLE for each in rule.opcodes if (rule, each) not in chosen]
    assert missing == []


def test_every_rule_has_a_case_for_each_type():
    forms = {form_of(case.mnemonic) for group in GROUPS.values() for case in group}
    missing = {}
    for rule in TABLE:
        tried = {of.name for form in forms if rule.matches(form) for of in form.types}
        if untried := set().union(*rule.types) - tried - NEWER_TYPES:
            missing.setdefault(rule.lift.__name__, set()).update(untried)
    assert missing == NO_SUCH_FORM


@pytest.mark.parametrize(
    ("mnemonic", "ours", "theirs", "emulated", "agree"),
    [
        ("abs.f32", 0x7FC0_0000, 0xFFFF_FFFF, False, True),
        ("abs.s32", 0x7FC0_0000, 0xFFFF_FFFF, False, False),
        ("abs.f32", 0x8000_0000, 0, True, False),
        ("abs.f32", 0x3F80_0001, 0x3F80_0000, True, False),
        ("abs.f16x2", 0x7E00_0001, 0x7FFF_0001, False, True),
        ("abs.f16x2", 0x7E00_0001, 0x7FFF_0002, False, False),
        ("ex2.approx.f32", 0x3F80_0002, 0x3F80_0000, True, True),
        ("ex2.approx.f32", 0x3F80_0002, 0x3F80_0000, False, False),
        ("ex2.approx.f32", 0x3F80_0004, 0x3F80_0000, True, False),
        ("ex2.approx.f32", 0x7F7F_FFFF, 0x7F80_0000, True, False),
        ("sin.approx.f32", 0x8000_0000, 0, True, False),
    ],
)
def test_what_counts_as_agreement(mnemonic, ours, theirs, emulated, agree):
    (case,) = cases(mnemonic, "T T")
    actual, expected = (np.full_like(column("f32", 0), bits) for bits in (ours, theirs))
    assert (0 not in wrong_rows(case, actual, expected, emulated=emulated)) == agree
