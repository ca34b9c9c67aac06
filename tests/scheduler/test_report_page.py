"""The page is parsed, and never rendered."""

import itertools
import pickle
import random
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest

import kfuse
from kfuse.fusion.refusal import Refusal
from kfuse.report import KernelReport, Submission, Temporary
from kfuse.report.history import History
from kfuse.report.layout import lay_out
from kfuse.report.outline import Kind, outline
from kfuse.report.repeats import Fold, fold_repeats

HOSTILE = [
    "scale<float>",
    "</script><script>alert(1)</script>",
    "</style></pre></svg><img src=x onerror=alert(1)>",
    "\"'&amp;{title}<!--",
    "拡大_сложить",
]


class Parser(HTMLParser):
    """Builds a tree, and insists that tags nest."""

    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()
        self.tree.start("root", {})

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag == "meta":
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def parse(html):
    parser = Parser()
    parser.feed(html)
    return parser.tree.end("root")


def page_of(report):
    return parse(report._repr_html_())


def find(element, name):
    return [each for each in element.iter() if f"kf-{name}" in each.get("class", "").split()]


def texts(elements):
    return ["".join(each.itertext()) for each in elements]


def nodes(element, kind="launch"):
    return [texts(node.iter("text")) for node in find(element, kind)]


def kernel(names, first=0, grid=1, code=None):
    members = tuple(range(first, first + len(names)))
    return KernelReport(names[0], members, tuple(names), (grid, 1, 1), (32, 1, 1), code, code)


def chain(groups, **fields):
    """Return a submission with a kernel for each group of names, in which each launch follows the one before."""
    *firsts, launches = itertools.accumulate(map(len, groups), initial=0)
    kernels = tuple(kernel(names, first) for names, first in zip(groups, firsts, strict=True))
    return Submission(launches, kernels, dependencies=tuple(itertools.pairwise(range(launches))), **fields)


def history_of(*submissions):
    history = History()
    for submission in submissions:
        history.add(submission)
    return history


def report_of(*submissions):
    return kfuse.Report(history_of(*submissions))


@pytest.fixture
def step(queue, launch, x, y):
    """Two launches that fuse, and a third that reads across their threads."""
    kept = queue.empty_like(x)

    def run():
        dropped = queue.empty_like(x)
        launch("scale", x, 2, dropped)
        launch("add", x, dropped, kept)
        launch("mirror", kept, y)

    return run


def test_a_page_shows_groups_temporaries_refusals_and_code(device, queue, step):
    with queue.fusion() as region:
        step()
    report, page = region.report, page_of(region.report)
    assert texts(find(page, "headline")) == ["3 launches → 2 kernels"]
    fused, apart, alone = find(page, "row")
    assert (find(page, "fused"), find(page, "kernel")) == ([fused], [fused, alone])
    assert (nodes(fused), nodes(alone)) == ([["0 scale", "out: 800 bytes"], ["1 add"]], [["2 mirror"]])
    assert texts(fused.iter("li")) == ["out of scale: 800 bytes in launch 0"]
    assert nodes(apart, "refusal") == [["UNKNOWN_INDEX"]]
    assert texts(apart.iter("p")) == [
        f"Launches 1 and 2 not fused: {kfuse.Reason.UNKNOWN_INDEX.value}",
        report.refusals[0].detail,
    ]
    assert [each.get("class") for each in find(page, "arrow")] == ["kf-arrow", "kf-arrow kf-refused"]

    last = report.kernels[1]
    on_a_gpu = {} if device == "cpu" else {"registers": str(last.registers), "shared": "0", "local": "0"}
    resources = dict(zip(texts(alone.iter("dt")), texts(alone.iter("dd")), strict=True))
    assert resources == {"grid": "4", "block": "64"} | on_a_gpu
    assert texts(alone.iter("pre")) == [code.expandtabs() for code in (last.llvm_ir, last.ptx) if code]
    assert pickle.loads(pickle.dumps(report))._repr_html_() == report._repr_html_()


def test_a_graph_has_a_page(queue, step):
    with queue.record() as graph:
        step()
    assert [node[0] for node in nodes(page_of(graph.report))] == ["0 scale", "1 add", "2 mirror"]


def test_the_page_says_why_little_happened(queue, launch, x, y):
    with queue.fusion() as empty:
        pass
    assert "Nothing has been submitted" in texts(find(page_of(empty.report), "report"))[0]
    with queue.fusion(False) as off:
        launch("scale", x, 2, y)
    assert texts(page_of(off.report).iter("li")) == ["fusion is off"]
    with queue.fusion() as read:
        launch("scale", x, 2, y)
        y.numpy()
    assert texts(page_of(read.report).iter("li")) == ["1 early submission forced by a read"]


def test_a_refusal_without_launches_is_shown():
    foreign = Submission(0, refusals=(Refusal(0, 0, kfuse.Reason.FOREIGN_ARRAY, "it ran at once"),))
    page = page_of(report_of(chain(["ab"]), foreign, chain(["c"])))
    assert texts(find(page, "caption")) == ["Launches 0-1", "Before launch 2", "Launch 2"]
    assert texts(find(page, "detail")) == ["it ran at once"]


def test_a_refusal_of_earlier_launches_is_not_taken_for_the_next_ones():
    remark = Submission(0, refusals=(Refusal(-2, -1, kfuse.Reason.SLOWER, "it was measured"),))
    page = page_of(report_of(chain(["a", "b"]), remark))
    assert texts(find(page, "caption")) == ["Launches 0-1", "Among the launches that ran as written"]


def test_the_mark_of_an_early_submission_is_not_drawn():
    assert len(find(page_of(report_of(chain(["ab"]), Submission(0))), "section")) == 1


@pytest.mark.parametrize("refusals", [(Refusal(0, 0, kfuse.Reason.NO_PLAN, ""),), ()], ids=["too early", "off"])
def test_what_ran_without_a_plan_leaves_the_plans_room(refusals):
    waiting = (chain([[f"k{k}"]], refusals=refusals) for k in range(100))
    assert texts(find(page_of(report_of(*waiting, chain(["ab"]))), "name"))[:2] == ["a + b", "k0"]


def test_time_and_advice_come_first():
    kernels = replace(kernel(["quick"]), seconds=1.0), replace(kernel(["slow"], 1), seconds=3.0)
    report = report_of(Submission(2, kernels, refusals=(Refusal(1, 1, kfuse.Reason.NO_PTX, "slow has none"),)))
    _, time, advice, *_ = find(page_of(report), "report")[0]
    assert texts(time.iter("li")) == [
        "75% of the GPU's time, about 3 s: slow",
        "25% of the GPU's time, about 1 s: quick",
    ]
    assert texts(advice.iter("li")) == report.advice == ["keep the PTX when you build: slow has none"]


def tiled(groups, **fields):
    """Each step starts with `a` and takes a microsecond."""
    made = chain(groups, **fields)
    counts = (group.count("a") or 1 for group in groups)
    made.kernels = tuple(replace(x, steps=n, seconds=n * 1e-6) for x, n in zip(made.kernels, counts, strict=True))
    return made


def test_the_passes_of_a_tiled_loop_are_drawn_as_one():
    page = page_of(report_of(tiled(["ababab", "ababab", "abab", "c"], scratch_bytes=1024)))
    assert "8.0 us" in texts(page.iter("dd"))
    assert texts(find(page, "name")) == ["Time", "A time loop: 8 steps of a + b", "c"]
    assert (nodes(page), nodes(page, "fold")) == ([["0 a"], ["1 b"], ["16 c"]], [["2-15 like 0-1, 7 times"]])
    assert "Launches 0-15 in 3 passes, of which the first is a" in texts(page.iter("p"))
    assert "1.0 KiB borrowed by time loops for second copies" in texts(page.iter("li"))


def test_a_fold_counts_each_pass_of_its_loops():
    assert "Launches 5-49 in 27 kernels" in texts(page_of(report_of(tiled(["aa", "aa", "b"] * 10))).iter("p"))


def test_loops_of_one_step_on_other_arrays_stay_apart():
    loops = tiled(["aaa", "aaa", "aa", "aa"])
    loops.dependencies = tuple(each for each in loops.dependencies if each != (5, 6))
    page = page_of(report_of(loops))
    assert texts(find(page, "name"))[1:] == ["A time loop: 6 steps of a", "A time loop: 4 steps of a"]


@pytest.mark.parametrize("count", [30, 50])
def test_refusals_without_launches_have_their_own_room(count):
    remarks = (Submission(0, refusals=(Refusal(-2, -1, kfuse.Reason.SLOWER, f"{k}"),)) for k in range(count))
    page = page_of(report_of(*(chain([[f"k{k}"]]) for k in range(60)), *remarks))
    assert texts(find(page, "detail")) == list(map(str, range(min(count, 40))))
    assert {each.tag for each in find(page, "section")} == {"div"}
    assert texts(find(page, "caption"))[-1].startswith("Some refusals are not drawn") == (count > 40)


def test_a_loop_is_drawn_once():
    step = chain(["ab", "c"])
    page = page_of(report_of(*[step] * 33_333, chain(["ab", "c"]), chain(["ab"])))
    assert texts(find(page, "caption")) == [
        "Launches 0-2, and the same 33333 more times",
        "Launches 100002-100003 · kernels as above",
    ]
    assert [each.tag for each in find(page, "section")] == ["div", "details"]


def test_repeated_kernels_fold_and_the_refusal_between_steps_stays():
    reasons = itertools.cycle([kfuse.Reason.CROSS_THREAD_WRITE, kfuse.Reason.CROSS_THREAD_READ])
    refusals = tuple(Refusal(k - 1, k, next(reasons), f"before {k}") for k in range(3, 600, 3))
    page = page_of(report_of(chain(["abc", "def"] * 100, refusals=refusals)))
    assert (len(nodes(page)), nodes(page, "fold")) == (6, [["6-599 like 0-5, 99 times"]])
    assert texts(find(page, "detail")) == ["before 3", "before 6"]
    assert "100 refusals for CROSS_THREAD_WRITE" in texts(page.iter("li"))


def test_a_fold_says_if_its_grids_differ():
    def title(grids):
        kernels = tuple(kernel("a", position, grid) for position, grid in enumerate(grids))
        return texts(find(page_of(report_of(Submission(9, kernels))), "name"))[-1]

    assert title([1] * 9) == "The kernel above is repeated 8 times"
    assert title(range(1, 10)) == "The kernel above is repeated 8 times, with other grids"


def test_repeated_launches_of_one_kernel_fold():
    temporaries = tuple(Temporary(position, "a", "out", 1024) for position in range(0, 192, 2))
    page = page_of(report_of(chain(["ab" * 96], temporaries=temporaries)))
    assert nodes(page) == [["0 a", "out: 1.0 KiB"], ["1 b"]]
    assert nodes(page, "fold") == [["2-191 like 0-1, 95 times", "95.0 KiB in all"]]


@pytest.mark.parametrize(
    ("looks", "pieces"),
    [
        ("aaaa", [0, 1, 2, 3]),
        ("xababababay", [0, 1, 2, Fold(3, 9, 2), 9, 10]),
        ("aaabaaabaaab", [0, 1, 2, 3, Fold(4, 12, 4)]),
        ("abcdefgh", [0, 1, 2, 3, 4, Fold(5, 8)]),
        ("abcdeeeeef", [0, 1, 2, 3, 4, Fold(5, 10)]),
    ],
)
def test_folding(looks, pieces):
    assert fold_repeats(looks, short=4, most=6) == pieces


def test_size_is_bounded_when_nothing_repeats():
    code = "a line of code\n" * 20_000

    def submission(number):
        kernels = tuple(kernel([f"k{number}_{k}_{m}" for m in range(40)], 40 * k, code=code) for k in range(40))
        far_apart = [(40 * k + m, 40 * (k + 11) + m) for k in range(12) for m in range(40)]
        return Submission(1600, kernels, dependencies=(*itertools.pairwise(range(1600)), *far_apart))

    html = report_of(*map(submission, range(63)))._repr_html_()
    assert len(html) < 3_000_000
    assert texts(find(parse(html), "caption"))[-1].startswith("Not drawn, for lack of room: 96000 launches")
    assert "Cut short" in html


def random_submission(rng):
    """Kernels whose launches interleave, and which do not run in the order of their positions."""
    groups = [rng.choices("abc", k=rng.choice([1, 1, 2, 5, 30])) for _ in range(rng.choice([1, 4, 30]))]
    launches = sum(map(len, groups))
    free = iter(rng.sample(range(launches), launches))
    kernels = [
        KernelReport("k", tuple(sorted(itertools.islice(free, len(names)))), tuple(names), (1, 1, 1), (1, 1, 1), None)
        for names in groups
    ]
    kernels = [replace(each, steps=rng.choice([1, 5])) if len(each.members) % 5 == 0 else each for each in kernels]
    order = [member for each in kernels for member in each.members]
    pairs = [pair for pair in itertools.combinations(order, 2) if rng.random() < 2 / launches]
    refusals = [Refusal(*rng.choices(order, k=2), rng.choice(list(kfuse.Reason)), "") for _ in groups]
    return Submission(launches, tuple(kernels), refusals=tuple(refusals), dependencies=tuple(pairs))


@pytest.mark.parametrize("seed", range(20))
def test_the_drawing_has_every_launch_and_exactly_the_edges(seed):
    submission = random_submission(random.Random(seed))
    (section,) = outline(history_of(submission).tallies())
    layers = list(itertools.chain(*lay_out(section)))
    boxes = [box for layer in layers for box in layer.boxes]
    assert sorted(position for box in boxes for position in box.node.positions) == list(range(submission.launches))

    drawn, source_at = set(), {}  # follows the strokes from layer to layer, as a reader does
    for layer in layers:

        def node_at(x, layer=layer):
            (node,) = [box.node for box in layer.boxes if abs(x - box.x) <= box.width / 2] or [None]
            return node

        lanes = {}
        for strand in layer.strands:
            source = source_at[strand.x_above, strand.is_refused]
            if target := node_at(strand.x):
                drawn.add((source, target, strand.is_refused))
            else:
                assert lanes.setdefault(strand.x, source) is source
        source_at = {(stem.x, stem.is_refused): node_at(stem.x) or lanes[stem.x] for stem in layer.stems}
    assert drawn == set(section.edges)

    node_of = {position: box.node for box in boxes for position in box.node.positions}
    true = {(node_of[a], node_of[b]) for a, b in submission.dependencies if node_of[a] is not node_of[b]}
    solid = {(before, after) for before, after, is_refused in drawn if not is_refused}
    refused = {(a, d) for a, b, _ in drawn for c, d, _ in drawn if b is c and b.kind is Kind.REFUSAL}
    assert true - refused == solid


def named(name):
    code = KernelReport(name, (0, 1), (name, name), (1, 1, 1), (1, 1, 1), name, name)
    refusal, temporary = Refusal(1, 2, kfuse.Reason.SLOWER, name), Temporary(0, name, name, 4)
    history = history_of(Submission(3, (code, kernel([name], 2)), (), (refusal,), (temporary,)))
    history.blame(name)
    return kfuse.Report(history)


@pytest.mark.parametrize(
    ("name", "shown"),
    [*zip(HOSTILE, HOSTILE, strict=True), ("a\udc80\0\x1b\r\u202eb", r"a\udc80\x00\x1b\r\u202eb")],
)
def test_names_stay_text(name, shown, tmp_path):
    def skeleton(page):
        return [(each.tag, sorted(each.attrib)) for each in page.iter()]

    named(name).save_html(tmp_path / "page.html")
    named("x" * len(shown)).save_html(tmp_path / "plain.html")
    page, plain = (parse((tmp_path / file).read_text(encoding="utf-8")) for file in ("page.html", "plain.html"))
    assert skeleton(page) == skeleton(plain)
    assert texts([*find(page, "name"), *find(page, "detail"), *page.iter("pre")]) == [shown] * 5


def test_names_from_llvm_ir_stay_text(tmp_path):
    program = kfuse.Program.from_llvm(r"""
        define ptx_kernel void @"<b>\1B\FF"(ptr %"<i>") { store i32 1, ptr %"<i>"  ret void }
        define ptx_kernel void @copy(ptr %x, ptr %y) { %v = load i32, ptr %x  store i32 %v, ptr %y  ret void }
    """)
    queue = kfuse.Queue("cpu")
    dropped, out = queue.empty(1, np.int32), queue.empty(1, np.int32)
    with queue.fusion() as region:
        queue.launch(next(iter(program.kernels.values())), 1, 1, dropped)
        queue.launch(program["copy"], 1, 1, dropped, out)
        del dropped
    region.report.save_html(tmp_path / "page.html")
    assert nodes(parse((tmp_path / "page.html").read_text("utf-8")))[0] == [r"0 <b>\x1b\udcff", "<i>: 4 bytes"]


def test_a_page_refers_to_nothing_and_has_no_scripts_or_ids(tmp_path):
    named("plain").save_html(tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text(encoding="utf-8")
    elements = list(parse(html).iter())
    assert {"script", "link", "img", "iframe", "object", "use"}.isdisjoint(each.tag for each in elements)
    assert not [key for each in elements for key in each.attrib if key in ("src", "href", "id") or key[:2] == "on"]
    assert not re.search(r"url\(|@import|://", html)


def test_styles_do_not_reach_the_rest_of_a_notebook():
    style, report = page_of(named("plain"))
    rules = re.sub(r"/\*.*?\*/|@container[^{]*\{|\([^()]*\)", "", style.text, flags=re.DOTALL)
    selectors = [each.strip() for rule in re.findall(r"([^{}]+)\{", rules) for each in rule.split(",")]
    assert len(selectors) > 10
    assert all(re.match(r"\.kf-report($|[ .])", each) for each in selectors)
    assert find(report, "report") == [report]
