"""Plants faults in a copy of kfuse, one at a time, and shows that the tests catch each.

python tests/planted_faults.py [WORD ...]     only the faults whose area or name has one of the words
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
REBUILD = """
import sys
from build_support.libraries import LIBRARIES, Path, compile_library
for each in LIBRARIES:
    if sys.argv[1] in each.sources:
        compile_library(each, Path(each.path))
"""
FORWARDER, TRACES = "interop/driver/forwarder", "fuzz/test_random_traces.py"


class Fault(NamedTuple):
    area: str
    name: str
    file: str
    right: str
    wrong: str
    tests: str
    """Where to look first, to save time."""


# fmt: off
FAULTS = [
    Fault("footprints", "an access is one byte wide", "fusion/isl/sets.py",
          "byte < start + {size}", "byte < start + 1", "fusion/test_legality.py fusion/test_shapes.py"),
    Fault("footprints", "a span ends at its last start", "fusion/analysis/footprint.py",
          "starts[1] + self.site.size - 1", "starts[1] - 1", "fusion/test_boundaries.py fusion/test_legality.py"),
    Fault("footprints", "a view's offset is lost", "fusion/accesses.py",
          "return sets.plus(self.pattern.offset, self.base)", "return self.pattern.offset", "fusion/test_shapes.py"),
    Fault("footprints", "narrow arithmetic never wraps", "fusion/analysis/arithmetic.py",
          "if self.context.intersect(value.domain()).is_subset(fits):", "if True:",
          "fusion/test_wide_indices.py fusion/test_hostile_kernels.py fusion/test_legality.py"),
    Fault("footprints", "an unknown pointer reaches nothing", "fusion/accesses.py",
          "return all(buffer is None or buffer.exposed for buffer in (self.buffer, other.buffer))", "return False",
          "fusion/test_legality.py scheduler/test_temporaries.py"),
    Fault("legality", "a write after a read is free", "fusion/legality.py",
          "if not first.access.may_conflict(second.access):",
          "if not (first.access.writes and first.access.may_conflict(second.access)):", "fusion/test_legality.py"),
    Fault("legality", "iterations never conflict", "fusion/legality.py",
          "if not conflicts.is_disjoint(apart):", "if False:", "fusion/test_legality.py"),
    Fault("legality", "a point may run twice, or never", "fusion/legality.py",
          "if not is_recomputable(member, private) and not _runs_once(placement):", "if False:",
          "fusion/test_legality.py fusion/test_boundaries.py fusion/test_blocks.py"),
    Fault("legality", "two kernels may print together", "fusion/legality.py",
          "if earlier.member.footprint.summary.prints and later.member.footprint.summary.prints:", "if False:",
          "fusion/test_legality.py"),
    Fault("promotion", "a later read keeps nothing alive", "fusion/liveness.py",
          "elif event.reads and time not in group and", "elif False and", "scheduler/test_temporaries.py"),
    Fault("promotion", "a write that may happen covers", "fusion/accesses.py",
          "_range_of(self.certain_relation)", "_range_of(self.relation)",
          "fusion/test_legality.py"),
    Fault("promotion", "the next replay reads nothing", "fusion/liveness.py",
          "reads_from_before(batch) if batch.repeats else []", "[]", "scheduler/test_graphs.py"),
    Fault("promotion", "an uncertain store is deferred", "fusion/emission/windows.py",
          "can_defer = can_defer and region.is_subset(written)", "pass",
          "fusion/test_elementwise.py fusion/test_boundaries.py"),
    Fault("barriers", "members never need one", "fusion/emission/phases.py",
          " or not _can_follow(group, since_barrier, stage):", ":", "fusion/test_blocks.py"),
    Fault("barriers", "shared memory is reused without one", "fusion/emission/phases.py",
          "phases.barriers.add(index)", "phases.barriers |= {index} - {index * (end > _WORTH_A_BARRIER)}",
          "fusion/test_blocks.py"),
    Fault("barriers", "a kernel may follow an early exit", "fusion/legality.py",
          "if exits_early(earlier.member.footprint):", "if False:", "fusion/test_blocks.py"),
    Fault("edges", "a group loses its outgoing edges", "fusion/schedule/kernel_graph.py",
          "[(merged, after) for after in self.edges.successors(node)]", "[]", "fusion/test_ordering.py"),
    Fault("edges", "a group need not be convex", "fusion/schedule/kernel_graph.py",
          "if node not in nodes and any(", "if False and any(", "fusion/test_ordering.py"),
    Fault("edges", "a write does not wait for reads", "fusion/schedule/dependencies.py",
          "self.writes + self.reads if writes else self.writes", "self.writes", "fusion/test_ordering.py"),
    Fault("cache keys", "offsets are left out", "scheduler/plans/keys.py",
          "offsets.append(offset - bases[number])", "offsets.append((offset - bases[number]) % 16)",
          "scheduler/test_caching.py"),
    Fault("cache keys", "a later stretch's array is a temporary", "scheduler/plans/keys.py",
          "KEPT if used[-1] >= stop or", "KEPT if False or", "scheduler/test_caching.py"),
    Fault("cache keys", "a stored plan ignores its launches", "planner/jobs.py",
          "self.kernels], batch, self.fuses", "self.kernels], self.fuses", "cache/test_plans.py"),
    Fault("executor", "two buffers may be one", "executor/executor.c",
          "->buffer != k) return false;", "->buffer != k) return true;", "scheduler/test_matching.py"),
    Fault("executor", "who can still read is ignored", "executor/executor.c",
          " && condition->second >> fate_of(allocation) & 1;", " && fate_of(allocation) < 4;",
          "scheduler/test_matching.py"),
    Fault("executor", "distances are ignored", "executor/executor.c",
          "condition->other) == condition->first;", "condition->other) <= INT64_MAX;", "scheduler/test_matching.py"),
    Fault("executor", "indices are ignored", "scheduler/plans/tapes.py",
          "conditions += self.fact_conditions()", "pass", "scheduler/test_matching.py"),
    Fault("executor", "an interrupted plan starts again", "scheduler/submitter.py",
          "tape, self._stream.state.launched - before)", "tape, 0)", "scheduler/test_interrupts.py"),
    Fault("forwarder", "an unknown call submits nothing", f"{FORWARDER}/lanes.c",
          "!atomic_load_explicit(&needs_attention, memory_order_acquire) && !(settings & SKIPS_SYNCS)",
          "!(settings & SKIPS_SYNCS)", TRACES),
    Fault("forwarder", "the legacy stream orders nothing", f"{FORWARDER}/lanes.c",
          "(each->stream == LEGACY_STREAM || on->stream == LEGACY_STREAM))",
          "each->stream == on->stream)", TRACES),
    Fault("forwarder", "the legacy stream orders one way", f"{FORWARDER}/lanes.c",
          "(each->stream == LEGACY_STREAM || on->stream == LEGACY_STREAM))",
          "on->stream == LEGACY_STREAM)", TRACES),
    Fault("forwarder", "a wait submits nothing", f"{FORWARDER}/waits.c",
          "interrupt_stream(on, WAITED, name_of(called));",
          "", TRACES),
    Fault("forwarder", "a skipped wait is never made", f"{FORWARDER}/waits.c",
          "submit(known.lane, \"a wait that was put off\");",
          "", TRACES),
    Fault("forwarder", "a wait for visible work is skipped", f"{FORWARDER}/waits.c",
          "!on->thread && !(reach & VISIBLE) &&",
          "!on->thread &&", "interop/test_exec.py::test_a_wait_that_can_be_noticed_is_not_skipped"),
    Fault("forwarder", "a launch overtakes held ones", f"{FORWARDER}/holding.c",
          "interrupt(on, NO_GAP, reach & OPAQUE",
          "(void)(on, NO_GAP, reach & OPAQUE", TRACES),
    Fault("forwarder", "a plan's key is not tested", f"{FORWARDER}/plans.c",
          "if (!kfuse_match(wanted->key, tape->data, (uint32_t)tape->size)) return false;",
          "", TRACES),
    Fault("forwarder", "a graph overtakes held launches", f"{FORWARDER}/graphs.c",
          "interrupt_stream(on, INTERRUPTED, name_of(called));",
          "", TRACES),
    Fault("forwarder", "an updated graph keeps its twin", f"{FORWARDER}/graphs.c",
          "if (of) drop_twin(of);\n    if (of && is_d",
          "if (of && is_d", TRACES),
    Fault("forwarder", "a free overtakes held launches", f"{FORWARDER}/memory.c",
          "interrupt_all(INTERRUPTED, name_of(called));\n    allocation *freed",
          "allocation *freed", TRACES),
    Fault("time loops", "a halo is one too small", "fusion/halos.py",
          "needed.max(axis=1))", "needed.max(axis=1) - 1)", "fuzz/test_random_loops.py"),
    Fault("time loops", "nonsense may become an index", "fusion/tolerance.py",
          "if not nonsense.isdisjoint(", "if False and not nonsense.isdisjoint(", "fusion/test_time_loop_hazards.py"),
    Fault("legality", "the iterations of a grid-stride loop need no order", "fusion/legality.py",
          "if not member.split and not is_flattened:", "if not member.split:", "fusion/test_striding.py"),
    Fault("time loops", "an edge is another buffer's", "fusion/emission/tiles/memory.py",
          "home = self._writer.pointer(field.buffer)", "home = self._writer.pointer(field.buffer._replace(number=0))",
          "fuzz/test_random_loops.py"),
    Fault("time loops", "a work array is left stale", "fusion/schedule/loops.py",
          "if not unit.liveness.is_dead(at, access, repeat.positions)", "if False", "fuzz/test_random_loops.py"),
    Fault("time loops", "a step has the scalars of the last", "fusion/emission/scalars.py",
          '"mul", period,',
          '"mul", builder.select(builder.compare("eq", period, 0), period, builder.binary("sub", period, 1)),',
          "fuzz/test_random_loops.py"),
    Fault("time loops", "no earlier step's array is kept", "fusion/repeat_legality.py",
          "if not all(liveness.is_dead(position, each, repeat.positions) for each in writes):", "if False:",
          "fusion/test_array_loops.py"),
    Fault("time loops", "a moving pointer reads anything", "fusion/repeat_legality.py",
          "if access.buffer in written or not is_certain:", "if False:", "fusion/test_array_loops.py"),
    Fault("time loops", "a mask spares no site", "fusion/time_loop.py",
          "if not sites.is_subset(written[field])}", "if False}", "fusion/test_masked_loops.py"),
    Fault("time loops", "a spared site may be stored", "fusion/emission/tiles/memory.py",
          "row, values, wanted)", "row, values, owned)", "fusion/test_masked_loops.py"),
    Fault("time loops", "a masked array is long enough", "fusion/repeat_legality.py",
          "if not is_tested and not lies_within(access.span, same):", "if False:", "fusion/test_masked_loops.py"),
    Fault("recurrences", "threads keep to their columns", "fusion/recurrence_legality.py",
          "if first.may_conflict(second):", "if False:", "fusion/test_recurrences.py"),
]
# fmt: on


def copy_project(folder: str) -> None:
    for part in ("kfuse", "tests", "benchmarks", "build_support"):
        shutil.copytree(ROOT / part, Path(folder, part))
    shutil.copy(ROOT / "pyproject.toml", folder)


def rebuild(folder: str, file: str, **variables: str) -> None:
    """Compile again each library of a copy that has one of kfuse's C files."""
    command = [sys.executable, "-c", REBUILD, f"kfuse/{file}"]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, capture_output=True)


def first_failure(fault: Fault) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        copy_project(folder)
        source = Path(folder, "kfuse", fault.file)
        source.write_text(source.read_text().replace(fault.right, fault.wrong))
        if source.suffix == ".c":
            rebuild(folder, fault.file)
        tests = [f"tests/{name}" for name in fault.tests.split()]
        run = pytest_in(folder, *tests)
    failure = re.search(r"^FAILED (.+?)( - .*)?$", run.stdout, re.MULTILINE)
    if failure and pytest_in(str(ROOT), failure[1]).returncode:
        sys.exit(f"{failure[1]} fails without a fault too")
    return failure[1] if failure else "a crash" if run.returncode < 0 else None


def pytest_in(folder: str, *tests: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=no", "-m", "not gpu", *tests]
    return subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, capture_output=True, text=True)


def main() -> None:
    chosen = [each for each in FAULTS if any(word in f"{each.area} {each.name}" for word in sys.argv[1:] or [""])]
    caught = 0
    for fault in chosen:
        failure = first_failure(fault)
        caught += failure is not None
        print(f"{fault.area:11} {fault.name:38} {failure or 'NOT CAUGHT'}", flush=True)
    print(f"{caught} of {len(chosen)} caught")
    sys.exit(caught < len(chosen))


if __name__ == "__main__":
    main()
