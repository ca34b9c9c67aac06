import itertools

import networkx as nx
import numpy as np
import pytest

from harness import cuda, each, fused, groups, ints, reasons
from kfuse import Reason

SOURCE = """
KERNEL plus(const int* a, const int* b, int* c, int n) { ID; if (i < n) c[i] = a[i] + b[i]; }
KERNEL barred(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[n - 1 - i] ^ 5; __threadfence(); }
KERNEL mixed(const int* a, const int* at, int* b, int n) { ID; if (i < n) b[i] = a[abs(at[i]) % n]; }
"""
N = 777


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


def kernel_graph(report):
    graph = nx.DiGraph(report.edges)
    graph.add_nodes_from(range(len(report.kernels)))
    return graph, {member: index for index, kernel in enumerate(report.kernels) for member in kernel.members}


def test_every_ordering_around_a_group_survives(queue, k):
    """0 and 1 come before the group (2, 4), each for one member; 3 runs beside it; 5 and 6 each follow one member."""
    table = [
        ("mixed", "p p a"),
        ("mixed", "q q b"),
        ("mixed", "a p t"),
        ("barred", "q side"),
        ("mixed", "b t u"),
        ("mixed", "t side v"),
        ("mixed", "q q b"),
    ]

    def script(**arrays):
        for name, arguments in table:
            each(queue, k[name], N, *(arrays[each] for each in arguments.split()))

    names = sorted({name for _, arguments in table for name in arguments.split()})
    result = fused(queue, script, **{name: ints(N, seed=seed) for seed, name in enumerate(names)})
    graph, kernel_of = kernel_graph(result.report)
    assert kernel_of[2] == kernel_of[4]
    accesses = [(set(arguments.split()[:-1]), arguments.split()[-1]) for _, arguments in table]
    orderings = [
        (first, second)
        for (first, (reads, write)), (second, (later_reads, later_write)) in itertools.combinations(
            enumerate(accesses), 2
        )
        if write in later_reads or later_write in {write, *reads}
    ]
    assert orderings == [(0, 2), (1, 4), (1, 6), (2, 4), (2, 5), (3, 5), (4, 6)]
    for first, second in set(orderings) - {(2, 4)}:
        assert kernel_of[first] < kernel_of[second]
        assert nx.has_path(graph, kernel_of[first], kernel_of[second])


def test_a_group_is_convex(queue, k):
    def script(a, t, u):
        each(queue, k["plus"], N, a, a, t)
        each(queue, k["barred"], N, t, u)
        each(queue, k["plus"], N, t, u, a)

    a = ints(N)
    result = fused(queue, script, a=a, t=0 * a, u=0 * a)
    assert groups(result) == [[0], [1], [2]]
    assert Reason.CYCLE in reasons(result)
    np.testing.assert_array_equal(result.a, 2 * a + (2 * a[::-1] ^ 5))


def test_a_fused_kernel_keeps_its_members_events(queue, k):
    def script(a, b, c):
        each(queue, k["plus"], N, a, a, a)
        event = each(queue, k["barred"], N, b, c)
        queue.launch(k["plus"], 7, 128, a, a, a, N, after=[event])

    result = fused(queue, script, a=ints(N), b=ints(N), c=ints(N))
    assert groups(result) == [[1], [0, 2]]
    assert result.report.edges == [(0, 1)]


def test_a_temporary_that_a_later_kernel_reads_is_stored(queue, k):
    def script(a, out):
        t, u = queue.empty_like(a), queue.empty_like(a)
        each(queue, k["plus"], N, a, a, t)
        each(queue, k["plus"], N, t, a, u)
        each(queue, k["barred"], N, u, out)

    a = ints(N)
    result = fused(queue, script, a=a, out=0 * a)
    assert (groups(result), result.report.eliminated_bytes) == ([[0, 1], [2]], a.nbytes)
    np.testing.assert_array_equal(result.out, 3 * a[::-1] ^ 5)
