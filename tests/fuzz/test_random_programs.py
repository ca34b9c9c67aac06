import dataclasses

import numpy as np
import pytest

import kfuse
from footprints import audited
from fuzz import rules, running
from fuzz.families import FAMILIES, GUARDS
from fuzz.features import has_fused
from fuzz.programs import Buffer, Discard, Kernel, Launch, Program, View, as_test, views_of
from fuzz.rounds import run_round
from fuzz.running import check
from fuzz.strategies import LANGUAGES
from kfuse.fusion import legality


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("device", "count"), [("sim", 20), ("cpu", 6), pytest.param("cuda", 20, marks=pytest.mark.gpu)]
)
def test_fused_equals_unfused(device, count, seed):
    fused, failed = [], []

    def test(program):
        failed.append(program)
        with kfuse.Queue(device) as queue:
            fused.append(has_fused(check(queue, program)))
        failed.pop()

    try:
        run_round(seed, count, test)
    except Exception as error:
        error.add_note(as_test(failed[-1]) if failed else "The generator itself failed.")
        raise
    assert any(fused)


def test_the_footprints_of_random_programs_hold_what_sim_records():
    def test(program):
        running.Machine(kfuse.Queue("sim"), program).run(fuse=False)

    with audited(most_accesses=5_000) as audit:
        run_round(0, 20, test)
    assert audit.launches > audit.skipped
    assert audit.exact


def launch(family, target, *sources, language="llvm", guard="if"):
    kernel = Kernel(family, language, len(target.shape), "int32", "int32", guard, formula="u * s + v")
    return Launch(kernel, (8, 4), target, sources, s=3, k=2)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "guard"), [(name, GUARDS[i % len(GUARDS)]) for i, name in enumerate(FAMILIES)])
def test_a_kernel_means_the_same_in_each_language(family, guard):
    target, sources = View(2, (5, 37), 1, (-1, 2)), [View(0, (5, 37)), View(1, (5, 37), transposed=True)]
    results = []
    for language in LANGUAGES:
        step = launch(family, target, *sources[: len(FAMILIES[family].sources)], language=language, guard=guard)
        machine = running.Machine(kfuse.Queue("sim"), Program((Buffer("int32"),) * 3, (step,)))
        machine.run(fuse=False)
        results.append(machine.seen[-1][1])
    assert all(np.array_equal(each, results[0]) for each in results)
    assert not np.array_equal(results[0], running.data("int32", target.end, 2))


def test_races_and_reads_of_discarded_values_are_invalid():
    x, y, shifted = View(0, (8,)), View(1, (8,)), View(0, (8,), 1)
    buffers = (Buffer("int32"),) * 2
    assert rules.is_valid(Program(buffers, (launch("unary", x, x), Discard(y), launch("periodic", y, shifted))))
    assert not rules.is_valid(Program(buffers, (launch("unary", shifted, x),)))
    assert not rules.is_valid(Program(buffers, (launch("periodic", x, x),)))
    assert not rules.is_valid(Program(buffers, (Discard(shifted), launch("unary", y, x))))


@pytest.mark.usefixtures("plans_here")
def test_a_wrong_fusion_is_noticed_and_printed_as_a_test(monkeypatch):
    x, y, z = (View(number, (211,)) for number in range(3))
    program = Program((Buffer("int32"),) * 3, (launch("unary", y, x), launch("periodic", z, y)))
    scope = {}
    exec(as_test(program), scope)
    scope["test_found_program"](kfuse.Queue("sim"))

    monkeypatch.setattr(legality, "check_pair", lambda *_, **__: None)
    other = dataclasses.replace(program.steps[1], k=5)  # its plan is not in the cache
    exec(as_test(dataclasses.replace(program, steps=(program.steps[0], other))), scope)
    with pytest.raises(AssertionError, match="changes with fusion"):
        scope["test_found_program"](kfuse.Queue("sim"))


def test_a_failure_shrinks_to_two_launches():
    failed = []

    def test(program):
        if any(step < 0 for each in program.steps for view in views_of(each) for step in view.steps):
            failed.append(program)
            raise ValueError("a reversed view")

    with pytest.raises(AssertionError, match="a reversed view"):
        run_round(0, 100, test)
    assert len(failed[-1].steps) == 2
