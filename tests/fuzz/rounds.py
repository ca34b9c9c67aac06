"""One round: hypothesis draws programs from one palette, and shrinks the first that fails."""

import traceback

import hypothesis

from fuzz.strategies import Palette, programs


def run_round(seed, count, test):
    """Call `test` on `count` programs, which depend on the seed alone."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(programs(Palette(seed)))
    def each(program):
        try:
            return test(program)
        except Exception:
            failure = traceback.format_exc()
        raise AssertionError(failure)  # as text, since hypothesis compares what frames hold, and isl's objects refuse

    each()
