"""The registry, the choice of expansions, and the libraries that are built in."""

import importlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg
from common import close, normal
from pretrained import run

import shardwright as sw
from shardwright import ops, te

BAR = """
import shardwright as sw
from shardwright import te

@sw.library.environment
class BarEnv:
    pass

@sw.library.node
def double(x):
    return te.compute(x.shape, lambda *at: 2 * x[at])
"""
FOO = """
import shardwright as sw
import barlib

sw.register_library(__name__, "FooLib")

@sw.library.node
def quadruple(x):
    return barlib.double.body(barlib.double.body(x))

@sw.library.expansion(quadruple, environments=[barlib.BarEnv])
def at_once(x):
    return sw.te.compute(x.shape, lambda *at: 4 * x[at])
"""


def test_one_package_of_nodes_needs_another(tmp_path, monkeypatch):
    (tmp_path / "barlib").mkdir()
    (tmp_path / "barlib/nodes.py").write_text(BAR)
    (tmp_path / "barlib/__init__.py").write_text(
        'import shardwright as sw\nfrom .nodes import *\nsw.register_library(__name__, "BarLib")'
    )
    (tmp_path / "foolib.py").write_text(FOO)
    monkeypatch.syspath_prepend(tmp_path)
    foolib = importlib.import_module("foolib")
    known = sw.libraries()
    assert known["FooLib"].needs == ["BarLib"]
    assert known["FooLib"].nodes == {"quadruple": {"at_once": None, "pure": None}}
    x = sw.Graph().input("x", (4,))
    y = known["BarLib"].double()(foolib.quadruple().set_expansion("pure")(foolib.quadruple()(x)))
    close(sw.forward(y, {"x": np.arange(4)}, devices=2), 32 * np.arange(4))
    for name, options, reason in [
        ("blas", {}, "built in"),
        ("Baz", {"needs": ["Qux"]}, 'needs "Qux"'),
    ]:
        with pytest.raises(ValueError, match=reason):
            sw.register_library("nowhere", name, **options)


def test_the_node_chooses_then_the_plan_then_the_library_then_the_best():
    """Each expansion is wrong by its own amount, which shows which ran."""

    def plus(extra):
        return lambda a, b, scale=1: te.compute(a.shape, lambda i: a[i] + scale * b[i] + extra)

    sw.register_library(__name__, "AddLib")
    add = sw.library.node(plus(0), name="Add")
    licensed = sw.library.environment(type("Licensed", (), {"check": lambda: "no licence"}))
    sw.library.expansion(add, name="paid", environments=[licensed])(plus(1))
    sw.library.expansion(
        add,
        name="even",
        check_op=lambda site: (site.inputs[0].shape[0] % 2 and "it is odd") or None,
    )(plus(2))
    sw.library.expansion(add, name="any")(plus(3))

    def ran(size, own=None, **options):
        x, primitive = sw.Graph().input("x", (size,)), add(scale=-1)
        y = (primitive.set_expansion(own) if own else primitive)(x, x)
        return sw.forward(y, {"x": np.ones(size)}, **options)[0]

    assert (ran(2), ran(3), ran(2, "pure"), ran(2, "ANY")) == (2, 3, 0, 3)
    assert (
        ran(2, expansions={"AddLib": "pure"}),
        ran(2, "even", expansions={"AddLib": "pure"}),
    ) == (0, 2)
    for own, reason in {
        "even": "it is odd. Those that do: any, pure",
        "paid": "no licence",
        "fast": "none of that name",
    }.items():
        with pytest.raises(
            sw.PlanError, match=rf'test_libraries.py:\d+: Add .*"{own}" does not apply: .*{reason}'
        ):
            ran(3, own)
    for library, reason in {"AddLib": "no expansion", "Other": "no library"}.items():
        with pytest.raises(ValueError, match=reason):
            ran(2, expansions={library: "fast"})
    w = sw.Graph().parameter("w", normal(2))
    with pytest.raises(sw.Error, match="differs from one device"):
        sw.plan(add()(w, w).sum(), sw.optim.SGD()).verify()


def test_the_command_lists_the_libraries_and_why_not():
    listed = {
        library["name"]: library["nodes"] for library in json.loads(run("libraries", "--json"))
    }
    assert listed.keys() == {
        "standard",
        "blas",
        "dnn",
        "lapack",
        "linalg",
        "pblas",
        "mpi",
        "nccl",
        "onnx",
    }
    assert listed["standard"].keys() == {"reduce", "copy", "fill", "transpose"}
    assert listed["mpi"].keys() == listed["nccl"].keys()
    assert [each["name"] for each in listed["lapack"]["getrf"]] == ["LAPACKE", "cuSOLVER"]
    assert "cuBLASLt   not here: it needs a GPU" in run("libraries", CUDA_VISIBLE_DEVICES="")


def test_built_in_nodes_take_a_choice_too():
    g, x = sw.Graph(), normal(2, 4, 2, 8)
    q = g.input("x", x.shape, "float64")
    outputs = [
        q.transpose(0, 1, 3, 2) @ q,
        ops.attention(q, q, q),
        ops.identity(q).sum(1) + ops.ones_like(q[:, 0]),
    ]
    pure = dict.fromkeys(["blas", "dnn", "standard"], "pure")
    for slow, fast in zip(
        sw.forward(outputs, {"x": x}, expansions=pure), sw.forward(outputs, {"x": x}), strict=True
    ):
        close(slow, fast)
    close(slow, x.sum(1) + 1)
    for output, name, reason in [
        (outputs[0], "cuBLASLt", "runs on cuda"),
        (outputs[1], "OpenBLAS", "none of that name"),
    ]:
        output.primitive.set_expansion(name)
        with pytest.raises(sw.PlanError, match=reason):
            sw.plan(output)
    outputs[1].primitive.set_expansion("cuDNN")
    with pytest.raises(sw.PlanError, match="needs bfloat16"):
        sw.plan(outputs[1], device="cuda")
    counts = g.input("counts", (2, 2), "int32")
    (slow,) = sw.plan(counts @ counts).slow_paths
    assert "BLAS multiplies only floats" in slow.why
    table = run(
        "plan", "--model", "gpt2-mini", "--device", "cpu", "--kernels", "--expansion", "blas=pure"
    )
    assert "forward  matmul " not in table
    assert " attention " in table


def definite(*shape):
    x = normal(*shape)
    return x @ x.swapaxes(-1, -2) + np.eye(shape[-1])


def test_lapack_and_linalg_agree_with_scipy():
    a, b = normal(37, 37), normal(37, 5)
    lu, pivots = sw.lapack.getrf(a)
    for ours, theirs in zip((lu, pivots), scipy.linalg.lu_factor(a), strict=True):
        close(ours, theirs, 1e-10)
    close(sw.lapack.getrs(lu, pivots, b), scipy.linalg.solve(a, b), 1e-9)
    close(sw.lapack.getri(lu, pivots), scipy.linalg.inv(a), 1e-9)
    close(
        np.tril(sw.lapack.potrf(definite(9, 9))), scipy.linalg.cholesky(definite(9, 9), lower=True)
    )
    assert sw.lapack.getrs(lu, pivots + 2**30, b).shape == b.shape
    close(sw.linalg.solve([[2, 0], [0, 4]], [1, 1]), [0.5, 0.25])
    for axes in (0, 1, ([0, 2], [2, 0]), (1, 1)):
        x, y = normal(2, 3, 4), normal(4, 3, 2)
        close(sw.linalg.tensordot(x, y, axes), np.tensordot(x, y, axes))
    with pytest.raises(ValueError, match="square matrices"):
        sw.linalg.inv(b)


def test_batches_and_right_sides_are_cut_unevenly():
    g, feeds = sw.Graph(), {"a": definite(5, 7, 7), "b": normal(7, 11)}
    a, b = g.input("a", (5, 7, 7), "float64"), g.input("b", (7, 11), "float64", None)
    outputs = [
        ops.Cholesky().shard(((6, 1, 1),))(a),
        ops.Inv().shard(((1, 3, 2),))(a),
        ops.Solve().shard(((2, 1, 1), (1, 3)))(a, b),
    ]
    functions = [
        lambda x: scipy.linalg.cholesky(x, lower=True),
        scipy.linalg.inv,
        lambda x: scipy.linalg.solve(x, feeds["b"]),
    ]
    for ours, function in zip(sw.forward(outputs, feeds, devices=6), functions, strict=True):
        close(ours, np.stack([function(x) for x in feeds["a"]]), 1e-10)
    loss = sum(each.sum() for each in outputs) * g.parameter("w", np.ones(()))
    sw.plan(loss, sw.optim.SGD(), devices=6).verify(feeds)
    assert (
        sw.plan(loss, sw.optim.SGD(), devices=6, device="cuda", precision="bf16-mixed").peak_bytes
        > 0
    )


@pytest.mark.parametrize("grid", [(2, 3), (3, 1), (1, 1)])
def test_pblas_on_sizes_that_the_grid_does_not_divide(grid):
    a, b, x = normal(13, 7), normal(7, 11), normal(7)
    close(sw.pblas.pgemm(a, b, grid), scipy.linalg.blas.dgemm(1, a, b))
    close(sw.pblas.pgemv(a, x, grid), scipy.linalg.blas.dgemv(1, a, x))


def test_pblas_keeps_blocks_and_trains():
    g = sw.Graph()
    a, b = g.parameter("a", normal(13, 7)), g.parameter("b", normal(7, 11))
    c = sw.pblas.pgemm(a, b, (2, 3))
    plan = sw.plan([(c * c).sum(), c], sw.optim.SGD(), devices=6)
    assert (plan.boxes(a, 5), plan.boxes(c, 5)) == (
        [(slice(7, 13), slice(5, 7))],
        [(slice(7, 13), slice(8, 11))],
    )
    plan.verify()


@pytest.mark.parametrize(
    ("function", "reason"), [(ops.inv, "is singular"), (ops.cholesky, "not positive definite")]
)
@pytest.mark.parametrize("batch_dim", [0, None])
def test_a_bad_matrix_stops_every_rank_with_the_cause(function, reason, batch_dim):
    g, a = sw.Graph(), definite(3, 4, 4)
    a[2, 1] = a[2, :, 1] = 0
    y = function(g.input("a", a.shape, "float64", batch_dim)).sum() * g.parameter("w", np.ones(()))
    with pytest.raises(sw.Error, match=reason):
        sw.forward(y, {"a": a}, devices=3)
    with (
        pytest.raises(sw.Error, match=reason),
        sw.launch(sw.plan(y, sw.optim.SGD(), devices=3), "cpu") as job,
    ):
        job.step({"a": a})


def use(comm):
    rank, size = comm.rank, comm.size
    parts = [np.arange(2 * size, dtype=np.int16).reshape(size, 2) * (r + 1) for r in range(size)]
    x, total = parts[rank], sum(parts)
    close(comm.all_reduce(x), total)
    close(comm.all_reduce(x / 2, "max"), parts[-1] / 2)
    assert (comm.reduce(x, 1) is None) == (rank != 1)
    close(comm.broadcast(x, size - 1), parts[-1])
    close(comm.all_gather(x), np.stack(parts))
    close(comm.reduce_scatter(x), total[rank : rank + 1])
    close(comm.all_to_all(x), np.stack(parts)[:, rank])
    assert comm.all_gather(x[:0]).shape == (size, 0, 2)
    if rank == 0:
        comm.send(normal(3, 2), 1)
    elif rank == 1:
        close(comm.receive(0), normal(3, 2))
    with pytest.raises(ValueError, match=r"rank 0 calls all_reduce.int16.0, 2.*rank 1 calls"):
        comm.all_reduce(x[:rank])
    with pytest.raises(ValueError, match="ranks divide"):
        comm.all_to_all(np.ones(size + 1))
    return rank


def test_a_communicator_of_threads():
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(use, sw.Communicator.local(3))) == [0, 1, 2]


def test_a_communicator_under_mpirun(tmp_path):
    command = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "btl",
        "self,vader",
        "--mca",
        "oob_tcp_if_include",
        "lo",
        "-n",
        "3",
    ]
    output = subprocess.run(
        [*command, sys.executable, __file__], capture_output=True, text=True, timeout=120
    )
    assert output.returncode == 0, output.stderr
    assert sorted(output.stdout.replace("\n", "")) == ["0", "1", "2"]


def test_cusolver_and_nccl_on_a_gpu():
    if why := sw.libraries()["nccl"].nodes["all_reduce"]["NCCL"]:
        pytest.skip(why)
    comm = sw.Communicator.nccl(sw.Communicator.nccl_id(), 0, 1)
    close(comm.all_reduce(normal(5)), normal(5))
    x = definite(3, 9, 9)
    a = sw.Graph().input("a", x.shape, "float64")
    for ours, theirs in zip(
        sw.forward([ops.inv(a), ops.cholesky(a)], {"a": x}, device="cuda"),
        (np.linalg.inv(x), np.linalg.cholesky(x)),
        strict=True,
    ):
        close(ours, theirs, 1e-10)


if __name__ == "__main__":
    print(use(sw.Communicator.mpi()))
