import pytest

import kfuse
from fuzz.idioms import draw_idiom
from fuzz.running_idioms import check_idiom, idiom_as_test, is_fused
from harness import gpu_fixture
from kfuse.fusion.schedule import recurrences

NAMES = ("reduction", "tiles", "obstacles", "recurrence", "edges", "plane", "functors")
SEEDS = {name: range(first, 3 * len(NAMES), len(NAMES)) for first, name in enumerate(NAMES)}

device = gpu_fixture()


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEDS)
def test_fused_equals_unfused(device, name):
    fused = 0
    for idiom in map(draw_idiom, SEEDS[name]):
        assert idiom.name == name
        try:
            with kfuse.Queue(device) as queue:
                fused += is_fused(idiom, check_idiom(queue, idiom))
        except Exception as error:
            error.add_note(idiom_as_test(idiom))
            raise
    assert fused


@pytest.mark.usefixtures("plans_here")
def test_a_wrong_recurrence_is_noticed_and_printed_as_a_test(monkeypatch):
    idioms = map(draw_idiom, range(108, 2000, len(NAMES)))
    exec(idiom_as_test(next(each for each in idioms if ("aside", "right") in each.features)), scope := {})
    monkeypatch.setattr(recurrences, "check_recurrence", lambda *_: None)
    with pytest.raises(AssertionError, match="changes with fusion"), kfuse.Queue("sim") as queue:
        scope["test_found_idiom"](queue)
