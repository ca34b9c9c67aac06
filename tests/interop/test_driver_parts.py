"""The parts of a forwarder's session that need no program."""

import functools
import itertools
import struct
import subprocess
from pathlib import Path

import pytest

from kfuse.backends.nvptx.resources import Resources
from kfuse.frontends.binaries import ptxas, recompiling
from kfuse.frontends.binaries.contraction import may_contract, with_rounded_products
from kfuse.frontends.binaries.fmas import Unproved
from kfuse.frontends.binaries.modules import modules_in, newest_for
from kfuse.frontends.binaries.native import Driver, LoadedModule
from kfuse.interop.cudart import build
from kfuse.interop.driver.device import RemoteDevice
from kfuse.interop.driver.kernels import Module, NativeKernel
from kfuse.interop.driver.trials import Trial
from kfuse.interop.emulator.loading import ptx_in

FIRST, SECOND, MEMBERS = 1, 2, 3
SOURCE = """
extern "C" __global__ void k(float* x) { x[0] = x[1] * x[2] - x[3] * x[4]; }
extern "C" __global__ void put(int* x) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    *x = 1111;
#else
    *x = 2222;
#endif
}
"""


def finish(seconds, idle=0.0, least=0):
    """Return a trial's winner, and each way that it has timed."""
    trial, timed = Trial([FIRST, SECOND, MEMBERS], 10, compares=True, least=least), []
    while turns := trial.turns:
        timed += turns
        assert [trial.note(way, idle, [seconds[way - 1]]) for way in turns][-1]
    return trial.winner(), timed


def test_a_long_plan_that_loses_runs_only_twice():
    assert finish([0.2, 0.19, 0.15]) == (0, [FIRST, MEMBERS, FIRST])


def test_a_slow_first_run_does_not_drop_a_plan():
    trial = Trial([FIRST, MEMBERS], 10, compares=True)
    for way, seconds in ((FIRST, 0.2), (MEMBERS, 0.15), (FIRST, 0.05)):
        trial.note(way, 0, [seconds])
    assert (trial.usual, trial.winner()) == (FIRST, FIRST)


def test_a_long_plan_that_wins_is_not_compared_again():
    assert finish([0.02, 0.01, 0.15]) == (SECOND, [FIRST, MEMBERS, FIRST, SECOND])
    assert finish([0.002, 0.001, 0.15]) == (SECOND, [FIRST, MEMBERS, *[FIRST, SECOND] * 3])


def test_a_plan_that_beats_the_bytes_of_its_launches_is_not_compared_with_them():
    assert finish([0.02, 0.01, 0.15], least=0.04) == (SECOND, [FIRST, FIRST, SECOND])
    assert finish([0.002, 0.001, 0.15], least=0.04) == (SECOND, [FIRST, *[FIRST, SECOND] * 3])
    assert finish([0.2, 0.19, 0.15], least=0.04) == (0, [FIRST, MEMBERS, FIRST])
    assert MEMBERS in finish([0.02, 0.01, 0.15], idle=0.03, least=0.04)[1]


def test_a_verdict_is_awaited_only_where_that_can_spare_a_long_run_and_never_for_long():
    patience = [Trial([FIRST, MEMBERS], 10, compares=True, least=least).patience for least in (0, 1e-3, 0.01, 60)]
    assert patience == [0, 0, 0.01, 0.02]


@pytest.mark.parametrize("fused_rivals", [1, 2])
def test_every_trial_ends_and_looks_first_only_until_its_plan_has_won(fused_rivals):
    ways = range(1, fused_rivals + 2)
    for *seconds, least in itertools.product([1e-4, 3e-3, 6e-3, 0.01, 0.15], repeat=len(ways) + 1):
        trial = Trial(ways, 10, compares=True, least=least)
        for _ in range(4):
            assert not (trial.is_first_look and trial.usual == FIRST)
            for way in trial.turns:
                trial.note(way, 0, [seconds[way - 1]])
        assert not trial.turns


def test_short_runs_are_all_repeated():
    winner, timed = finish([2e-4, 5e-5, 1e-4])
    assert (winner, timed.count(MEMBERS)) == (SECOND, 4)


def test_a_plan_must_gain_more_than_holding_has_cost():
    assert [finish([8e-4, 9e-4, 1e-3], idle)[0] for idle in (0, 5e-4)] == [FIRST, 0]


@pytest.mark.parametrize("unfused", [40e-6, 0.01])
def test_a_plan_must_save_more_than_the_host_spends_on_it(unfused):
    assert [finish([unfused - saved] * 2 + [unfused])[0] for saved in (10e-6, 2e-6)] == [FIRST, 0]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("mul.f32 a, b, c; add.f32 d, a, e;", True),
        ("div.approx.ftz.f32 a, b, c; mov.f32 m, a; sub.ftz.f32 d, m, e;", True),
        ("mul.rn.f32 a, b, c; add.f32 d, a, e;", False),
        ("mul.f64 a, b, c; add.rn.f64 d, a, e;", False),
        ("mul.lo.s32 a, b, c; add.s32 d, a, e; // mul.f32 a, b, c; add.f32 d, a, e;\n", False),
    ],
)
def test_whether_the_assembler_has_a_choice(code, expected):
    assert may_contract(f".entry k() {{ {code} }}", "k") == expected


@pytest.fixture
def fatbin(tmp_path):
    if not (nvcc := build.find_nvcc()):
        pytest.skip("needs nvcc")

    def built(*codes, source=SOURCE):
        (tmp_path / "k.cu").write_text(source)
        targets = [f"-gencode=arch=compute_{arch},code={code}" for arch, code in codes]
        subprocess.run([nvcc, "-fatbin", *targets, "k.cu"], cwd=tmp_path, check=True)
        return (tmp_path / "k.fatbin").read_bytes()

    return built


def test_the_code_that_the_driver_would_run_decides(fatbin):
    data = fatbin(("80", "sm_80"), ("80", "compute_80"))
    release = ptxas.version_of(Path(build.find_nvcc()).with_name("ptxas"))
    assert "fma" not in LoadedModule(data, Driver(86, 1)).ptx
    assert "fma.rn.f32" in LoadedModule(data, Driver(86, 1)).with_native_fmas("k")
    assert "fma.rn.f32" in LoadedModule(data, Driver(90, release)).with_native_fmas("k")
    assert not LoadedModule(data, Driver(75, release)).ptx
    assert not LoadedModule(data[:200], Driver(80, release)).ptx


def test_the_session_and_the_emulator_take_the_ptx_whose_suffix_fits(fatbin):
    data = fatbin(*((each, f"compute_{each}") for each in ("80", "90a", "100f")))
    for capability, target in {89: "80", 90: "90a", 100: "100f", 103: "100f", 120: "80"}.items():
        assert f".target sm_{target}\n" in (ptx := ptx_in(data, capability))
        assert LoadedModule(data, Driver(capability, 13_000)).ptx == ptx
    assert ptx_in(data, 75) is None


def test_machine_code_keeps_to_its_generation_and_its_suffix(fatbin):
    (module,) = modules_in(fatbin(("100", "sm_100"), ("100a", "sm_100a")))
    taken = [newest_for(module.cubins, capability) for capability in (90, 100, 103, 120)]
    assert [each and each.architecture for each in taken] == [None, "sm_100a", "sm_100", None]


def test_a_power_whose_constants_the_option_against_contraction_would_fold_is_proved(fatbin):
    source = 'extern "C" __global__ void power(double* x) { x[0] = x[1] * pow(x[2] * x[3] + x[4], 1.4) + x[5]; }'
    module = LoadedModule(fatbin(("90", "sm_90"), ("90", "compute_90"), source=source), Driver(90, 13_000))
    assert isinstance(module.with_native_fmas("power"), str)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("mul.f32 a, b, c; add.f32 d, a, e;", "mul.rn.f32 a, b, c; add.f32 d, a, e;"),
        ("mul.f64 a, b, c; cvt.rzi.f64.f64 d, a; add.f64 e, d, d;", "same"),
        (
            "mul.f64 a, b, c; setp.lt.f64 p, a, b; mov.f64 m, a;",
            "mul.rn.f64 a, b, c; setp.lt.f64 p, a, b; mov.f64 m, a;",
        ),
        ("mul.f32 a, b, c; fma.rn.f32 d, a, b, a; mul.rn.f32 e, a, a; add.f32 f, d, e;", "same"),
        ("div.approx.f32 a, b, c; add.f32 d, a, e;", None),
        ("mad.f32 a, b, c, d;", None),
    ],
)
def test_which_products_get_a_rounding(code, expected):
    wanted = expected and f".entry k() {{ {code if expected == 'same' else expected} }}"
    assert with_rounded_products(f".entry k() {{ {code} }}", "k") == wanted


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "compute_90", "/* .target sm_100a */ sm_90"])
def test_the_fmas_of_loose_ptx_are_proved_for_its_own_target(target):
    """Numba's names `sm_90a`, and goes to the driver as it is or linked."""
    code = "ld.param.u64 p, [x]; ld.f64 a, [p]; ld.f64 b, [p+8]; mul.f64 c, a, b; add.f64 a, c, a; st.f64 [p], a;"
    head = f".version 8.0\n.target {target}\n.address_size 64\n.visible .entry k(.param .u64 x)"
    ptx = f"{head} {{ .reg .b64 p; .reg .f64 a, b, c; {code} ret; }}"
    release = ptxas.version_of(Path(build.find_nvcc()).with_name("ptxas"))
    assert "fma.rn.f64" in LoadedModule(ptx.encode(), Driver(90, release)).with_native_fmas("k")
    linked = recompiling._link(f"{ptx}\0".encode(), "PTX", [f"-arch=sm_90{'a' * (target == 'sm_90a')}"], "cubin")
    assert LoadedModule(linked, Driver(90, release), source=recompiling.Source(ptx.encode(), "ptx", ())).ptx == ptx


def test_what_an_unknown_assembler_makes_is_not_taken_on_trust(fatbin):
    data = fatbin(("80", "compute_80"))
    release = ptxas.version_of(Path(build.find_nvcc()).with_name("ptxas"))
    assert "no ptxas of the driver's CUDA 99.1" in LoadedModule(data, Driver(90, 99_010)).with_native_fmas("k").why
    assert "options" in LoadedModule(data, Driver(90, release), has_options=True).with_native_fmas("k").why


def test_ptx_that_is_not_the_source_of_the_machine_code_is_refused(fatbin):
    module = LoadedModule(fatbin(("90a", "sm_90a"), ("90", "compute_90")), Driver(90, 13_000))
    assert isinstance(module.with_native_fmas("put"), Unproved)


OWN_MEANINGS = """
.version 8.0
.target sm_90
.address_size 64
.const .u32 one = 1;
.const .u64 table[1] = {one};
""" + "".join(
    f".entry {name}(.param .u64 x) {{ .reg .b64 a, b; .reg .b32 r; ld.param.u64 a, [x]; {code} st.u32 [a], r; ret; }}\n"
    for name, code in {
        "plain": "mov.u32 r, %ctaid.x;",
        "placed": "mov.u32 r, %clusterid.x;",
        "looks_up": "ld.const.u64 b, [table]; ld.const.u32 r, [b];",
    }.items()
)


@pytest.mark.parametrize(("symbol", "words"), [("plain", None), ("placed", "cluster"), ("looks_up", ".const")])
def test_what_the_programs_launch_may_give_another_meaning_is_not_fused(symbol, words):
    module = Module(1, "", functools.partial(LoadedModule, OWN_MEANINGS.encode()), None)
    device = RemoteDevice("a GPU", Driver(90, 13000), 48 << 10, 2048, None)
    kernel = NativeKernel(symbol, module, device, struct.pack("<2Q", 0, 8), Resources("", 8, 0, 0))
    kernel.prepare()
    assert words in kernel.objection.detail if words else kernel.objection is None
