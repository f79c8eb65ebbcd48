import networkx as nx
import numpy as np
import pytest

from tff_fl import mixing_matrix
from tff_fl.algorithms.gossip.mixing import checked_matrix, spectral_gap

PATH = np.array([[2, 1, 0], [1, 1, 1], [0, 1, 2]]) / 3  # Of the graph 0 - 1 - 2.


@pytest.mark.parametrize(
    ("topology", "nodes", "degrees", "gap"),
    [
        ("complete", 5, [4] * 5, 1),
        ("ring", 8, [2] * 8, 2 / 3 * (1 - np.cos(2 * np.pi / 8))),
        ("torus", 12, [4] * 12, 2 / 5),
        ("torus", 4, [2] * 4, 2 / 3),
        ("star", 6, [5, 1, 1, 1, 1, 1], 1 / 6),
        *((name, 2, [1, 1], 1) for name in ("complete", "ring", "star", "erdos_renyi")),
        *((name, 1, [0], 1) for name in ("complete", "ring", "star", "erdos_renyi")),
    ],
)
def test_a_topology_has_its_degrees_and_its_known_gap(topology, nodes, degrees, gap):
    matrix = checked_matrix(mixing_matrix(topology, nodes))
    assert ((matrix > 0).sum(axis=1) - 1).tolist() == degrees
    assert spectral_gap(matrix) == pytest.approx(gap)


def test_a_random_graph_is_connected_weighted_by_degree_and_seeded():
    matrices = [checked_matrix(mixing_matrix("erdos_renyi", 9, seed=s)) for s in range(40)]
    assert len({matrix.tobytes() for matrix in matrices}) == 40
    np.testing.assert_array_equal(mixing_matrix("erdos_renyi", 9, seed=7), matrices[7])
    graph = nx.Graph(matrices[0] - np.diag(np.diag(matrices[0])))
    for a, b, weight in graph.edges(data="weight"):
        assert weight == 1 / (1 + max(graph.degree[a], graph.degree[b]))


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1 2",
        "\ufeffsource,target\r\n0,1\r\n1,2\r\n\r\n",
        "# A path\n% in three nodes\n1\t2  # the second edge\n0\t1\n",
        '"From Node";"To Node"\r"0";"1"\r"1";"2"\r',
        "0 1 {}\n1 2 {}\n",
        "0, 1,\n1, 0,\n2, 1,\n1, 1,\n,,\n",
        "0.000e+00 1.000e+00\n1.000e+00 2.000e+00\n",
        "1 2\n2 3\n",
        "100 20\n20 3\n",
    ],
)
def test_an_edge_list_reads_as_people_save_it(tmp_path, text):
    (tmp_path / "edges.txt").write_bytes(text.encode())
    np.testing.assert_allclose(mixing_matrix(str(tmp_path / "edges.txt"), 3), PATH)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n", "no edges"),
        (b"0 1\n2\n", "line 2 has 1 values"),
        (b"0 1 0.5\n", "line 1 has 3 values.*weight"),
        (b"0 x\n1 2\n", "line 1: 'x' is not"),
        (b"ann bo\nbo cy\n", "line 2: 'bo' is not"),
        (b"0 1\n1.5 2\n", "'1.5' is not"),
        (b"0 1\n1 nan\n", "'nan' is not"),
        (b"0 1\n1 2\n", "names 3 nodes.*has 4"),
        (b"1 2\n5 6\n", "disconnected.*node 1 to node 5"),
        ("0 1\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_wrong_edge_list_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "edges.txt").write_bytes(content)
    with pytest.raises(ValueError, match=f"edges.txt.*{message}"):
        mixing_matrix(tmp_path / "edges.txt", 4)


@pytest.mark.parametrize(
    ("topology", "nodes", "message"),
    [
        ("rign", 4, "ring, torus"),
        ("torus", 7, "7 is no such product"),
        ("ring", 0, "at least 1"),
        ("complete", 10**6, "at most 2048"),
    ],
)
def test_a_wrong_topology_is_refused(topology, nodes, message):
    with pytest.raises(ValueError, match=message):
        mixing_matrix(topology, nodes)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ("ring", "mixing_matrix"),
        ([[0.5, 0.5]], "n x n"),
        ([[1, 1], [1, 1]], "row 0 sums to 2"),
        ([[0.5, 0.5], [1, 0]], "column 0 sums to 1.5"),
        ([[1.5, -0.5], [-0.5, 1.5]], "negative"),
        ([[np.nan, 1], [1, 0]], "NaN"),
        (np.eye(2), "disconnected: node 1"),
        ([[0, 1], [1, 0]], "cycle"),
    ],
)
def test_a_matrix_that_would_not_find_the_mean_is_refused(matrix, message):
    with pytest.raises((TypeError, ValueError), match=message):
        checked_matrix(matrix)


def test_float32_rounding_passes():
    np.testing.assert_allclose(checked_matrix(np.float32(PATH)), PATH, atol=1e-7)
