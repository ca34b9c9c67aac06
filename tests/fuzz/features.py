"""Names what a program covers, as pairs of a topic and a case."""

import itertools

from fuzz import rules
from fuzz.families import FAMILIES
from fuzz.programs import Launch, Run, views_of


def has_fused(reports):
    return any(len(kernel.members) > 1 for report in reports for kernel in report.kernels)


def features(program, reports):
    return {*_written(program), *_outcome(reports)}


def _written(program):
    for step in program.steps:
        yield "step", FAMILIES[step.kernel.family].kind if isinstance(step, Launch) else type(step).__name__.lower()
        if isinstance(step, Launch):
            yield from ((topic, str(getattr(step.kernel, topic))) for topic in ("language", "rank", "dtype"))
            if FAMILIES[step.kernel.family].threads != "block":
                yield "guard", step.kernel.guard
    views = {view for step in program.steps for view in views_of(step)}
    cases = {
        ("view", "reversed"): any(step < 0 for view in views for step in view.steps),
        ("view", "with gaps"): any(view.padding or {2, -2} & set(view.steps) for view in views),
        ("view", "transposed"): any(view.transposed for view in views),
        ("view", "overlapping"): any(itertools.starmap(rules.overlap, itertools.combinations(views, 2))),
        ("run", "replayed"): program.recorded,
        ("run", "replayed, rebound"): program.recorded and any(run != Run(run.times) for run in program.runs),
        ("run", "region repeated"): not program.recorded and len(program.runs) > 1,
    }
    yield from (case for case, holds in cases.items() if holds)


def _outcome(reports):
    for report in reports:
        yield from (("refusal", refusal.reason.name.lower()) for refusal in report.refusals)
        if report.eliminated_bytes:
            yield "fused kernel", "drops a temporary"
        for ptx in (kernel.ptx or "" for kernel in report.kernels if len(kernel.members) > 1):
            marks = {"has wide accesses": (".v2.", ".v4."), "has a barrier": ("bar.sync", "barrier.sync")}
            yield from (("fused kernel", case) for case, texts in marks.items() if any(each in ptx for each in texts))
