"""Draws each peer's time over kfuse's, workload by workload. `chart.py RESULTS.json CHART.svg` draws a saved run."""

import json
import statistics
import sys
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from targets import TITLES, Results, speedups_over, times_of

FASTER, SLOWER, INK, RULE = "#2b7bba", "#d1492e", "#222222", "#cccccc"
PANELS = (("graph",), ("torch.compile",), ("xla",), ("cupy",), ("cupy.fuse", "numba.cuda"))
PANELS_ON_A_CPU = (("unfused",), ("numpy",), ("numba",))
BOUND_BY_LAUNCHES = ("fdtd", "tensors")  # the floor says nothing of these
STYLE = {"font.size": 9, "svg.hashsalt": "kfuse", "text.color": INK}  # the salt makes the file repeatable


def draw_speedups(axes: Axes, results: Results, peers: tuple[str, ...], widest: float) -> None:
    """Peers that share a panel ran different workloads, so each bar names its own."""
    names = list(results["steps"])
    for peer in peers:
        for name, speedup in speedups_over(results, peer).items():
            colour, row = FASTER if speedup >= 1 else SLOWER, names.index(name)
            axes.barh(row, speedup - 1, left=1, height=0.62, color=colour)
            label = f"{speedup:.{2 if speedup < 2 else 1 if speedup < 10 else 0}f}"
            label += f"  {TITLES[peer]}" if len(peers) > 1 else ""
            weight, ink = ("normal", INK) if speedup >= 1 else ("bold", SLOWER)
            axes.annotate(
                label, (max(speedup, 1), row), (4, 0), textcoords="offset points", va="center", color=ink, weight=weight
            )
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set(xscale="log", xlim=(0.5, 4 * widest))
    axes.set_title(" and ".join(TITLES[peer] for peer in peers), loc="left", fontsize=9.5, weight="bold")
    if len(peers) == 1:
        mean = statistics.geometric_mean(speedups_over(results, peers[0]).values())
        axes.set_xlabel(f"geometric mean {mean:.2f}", loc="left")


def draw_times(axes: Axes, results: Results) -> None:
    for row, (name, seconds) in enumerate(times_of(results, "replay").items()):
        ratio = seconds / results["steps"][name]["floor"]
        axes.text(0.5, row, f"{1e6 * seconds:,.0f} µs", ha="right", va="center")
        axes.text(0.88, row, "" if name in BOUND_BY_LAUNCHES else f"{ratio:.2f}", ha="right", va="center")
    axes.set_xlim(0, 1)
    axes.set_title("kfuse; over floor", loc="left", fontsize=9.5, weight="bold")


def draw(results: Results, path: Path) -> None:
    layout = PANELS if results["device"].startswith("cuda") else PANELS_ON_A_CPU
    panels = [ran for peers in layout if (ran := tuple(peer for peer in peers if times_of(results, peer)))]
    names = list(results["steps"])
    widest = max((max(speedups_over(results, peer).values()) for peers in panels for peer in peers), default=1)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(max(2.2 + 1.65 * len(panels), 7), 1.2 + 0.29 * len(names)), layout="constrained")
        (row,) = figure.subplots(
            1, 1 + len(panels), sharey=True, squeeze=False, width_ratios=[0.85, *[1] * len(panels)]
        )
        draw_times(row[0], results)
        for axes, peers in zip(row[1:], panels, strict=True):
            draw_speedups(axes, results, peers, max(widest, 2))
        for axes in row:
            axes.spines[:].set_visible(False)
            axes.tick_params(which="both", length=0, labelbottom=False)
            axes.set_yticks(range(len(names)), names)
            axes.set_ylim(len(names) - 0.5, -0.5)
            axes.hlines(
                [k + 0.5 for k in range(len(names))], 0, 1, RULE, linewidth=0.4, transform=axes.get_yaxis_transform()
            )
        title = f"How many times faster kfuse is than each peer, on {results['hardware']}."
        figure.suptitle(f"{title} Red is a loss; bars are logarithmic.", x=0.005, ha="left", fontsize=10)
        figure.savefig(
            path, facecolor="white", metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
        )


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
