"""Tensor expressions under schedules, against NumPy."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from common import close, normal

import shardwright as sw
from shardwright import te


def floats(*shape):
    return normal(*shape).astype(np.float32)


def check(schedule, tensors, inputs, *expected, tolerance=1e-5):
    """Compiled for the CPU, and each target's nest through the interpreter."""
    lowered = te.lower(schedule, tensors)
    cpu, cuda = te.build(lowered), te.build(lowered, "cuda")
    for run in (cpu, cpu.interpret, cuda.interpret):
        outputs = [np.full(t.shape, 77, t.dtype) for t in tensors[len(inputs) :]]
        run(*inputs, *outputs)
        for output, wanted in zip(outputs, expected, strict=True):
            close(output, wanted, tolerance)
    assert "__global__" in cuda.source
    return str(lowered)


def extents(stage):
    assert all(axis.range.start.val == 0 for axis in stage.op.axis)
    return [axis.range.end.val for axis in stage.op.axis]


def copy_of(size):
    a = te.placeholder((size, size), name="A")
    return a, te.compute((size, size), lambda i, j: a[i, j], name="B"), floats(size, size)


def test_a_strided_read_shrinks_its_producer():
    a, b, x = copy_of(7)
    c = te.compute((3, 3), lambda i, j: b[i + 1, j * 2], name="C")
    s = te.create_schedule(c.op)
    check(s, [a, c], [x], x[1:4, 0:5:2])
    assert extents(s[b]) == [3, 5]


def test_fused_loops_are_one():
    a, b, x = copy_of(8)
    s = te.create_schedule(b.op)
    fused = s[b].fuse(*s[b].op.axis)
    assert check(s, [a, b], [x], x).count("for ") == 1
    assert int(fused.range.end) == 64


def test_an_uneven_split_guards_its_tail():
    a, b, x = copy_of(9)
    s = te.create_schedule(b.op)
    outer, inner = s[b].split(s[b].op.axis[0], 2)
    assert "if i.outer * 2 + i.inner < 9:" in check(s, [a, b], [x], x)
    assert (outer.range.end.val, inner.range.end.val) == (5, 2)


@pytest.mark.parametrize("in_else", [False, True])
def test_a_condition_narrows_what_is_computed(in_else):
    a, b, x = copy_of(8)
    sides = slice(None, None, -1 if in_else else 1)
    c = te.compute(
        (3, 3), lambda i, j: te.if_then_else(te.all(i < 2, j < 1), *(b[i, j] + 1, 0)[sides])
    )
    s = te.create_schedule(c.op)
    i, j = np.indices((3, 3))
    check(s, [a, c], [x], np.where((i < 2) & (j < 1), *(x[:3, :3] + 1, 0)[sides]))
    assert extents(s[b]) == ([3, 3] if in_else else [2, 1])


@pytest.mark.parametrize("boundary", [None, "zero", "clamp"])
def test_a_skewed_read_needs_a_boundary(boundary):
    a = te.placeholder((256, 256), name="A")
    b = te.compute((256, 256), lambda i, j: 2 + a[i, j], name="B", boundary=boundary)
    c = te.compute((256, 256), lambda i, j: b[i + j, j] * 2, name="C")
    s = te.create_schedule(c.op)
    s[c].split(s[c].op.axis[0], 32)
    s[b].split(s[b].op.axis[0], 32)
    s[b].compute_at(s[c], s[c].op.axis[1])
    if boundary is None:
        with pytest.raises(
            ValueError, match=r'reads "B" out of bounds: on axis 0 from 0 to 510, .* 255'
        ):
            te.lower(s, [a, c])
        return
    x, (i, j) = floats(256, 256), np.indices((256, 256))
    nearest = (2 + x[np.minimum(i + j, 255), j]) * 2
    check(s, [a, c], [x], nearest * ((i + j <= 255) | (boundary == "clamp")))
    assert extents(s[b]) == [1, 1]


def test_a_constant_fills():
    a = te.compute((128, 128), lambda i, j: 1, name="A")
    check(te.create_schedule(a.op), [a], [], np.ones((128, 128)))
    out = np.zeros((128, 128), np.float32)
    te.build(te.lower(te.create_schedule(a.op), [a]))(out)
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("boundary", "mode"), [(None, None), ("zero", "constant"), ("clamp", "edge")]
)
def test_a_blur_needs_a_boundary(boundary, mode):
    a = te.placeholder((128, 128), name="A", boundary=boundary)
    b = te.compute((126, 126), lambda i, j: (a[i - 1, j] + a[i, j] + a[i + 1, j]) / 3, name="B")
    if boundary is None:
        with pytest.raises(ValueError, match='reads "A" out of bounds: on axis 0 from -1 to 126'):
            te.lower(te.create_schedule(b.op), [a, b])
        return
    x = floats(128, 128)
    padded = np.pad(x, ((1, 0), (0, 0)), mode)[:, :126]
    check(te.create_schedule(b.op), [a, b], [x], sum(padded[k : k + 126] for k in range(3)) / 3)


def test_attached_stages_nest():
    c = te.compute((5, 16), lambda i, j: 5, name="C")
    d = te.compute((5, 16), lambda i, j: c[i, j] * 2, name="D")
    e = te.compute((5, 16), lambda i, j: d[i, j] * 4, name="E")
    s = te.create_schedule(e.op)
    s[c].compute_at(s[d], s[d].op.axis[1])
    s[d].compute_at(s[e], s[e].op.axis[1])
    check(s, [e], [], np.full((5, 16), 40))
    assert extents(s[c]) == extents(s[d]) == [1, 1]


def test_an_inlined_stage_has_no_buffer():
    c = te.compute((5, 16), lambda i, j: i * j, name="C")
    d = te.compute((5, 16), lambda i, j: c[i, j] * 2, name="D")
    s = te.create_schedule(d.op)
    s[c].compute_inline()
    assert "C" not in check(s, [d], [], 2 * np.outer(range(5), range(16)))


def product(m, n, depth, dtype="float32"):
    a, b = te.placeholder((m, depth), dtype, "A"), te.placeholder((depth, n), dtype, "B")
    k = te.reduce_axis(depth)
    return a, b, te.compute((m, n), lambda i, j: te.reduce_sum(a[i, k] * b[k, j], axis=k), name="C")


def test_a_product_in_shared_tiles():
    a, b, c = product(19, 21, 13)
    s = te.create_schedule(c)
    tiles = [s.cache_read(each, "shared", [c]) for each in (a, b)]
    local = s.cache_write(c, "local")
    row, column, i, j = s[c].tile(*s[c].op.axis, 8, 8)
    (y, i), (x, j) = s[c].split(i, nparts=4), s[c].split(j, nparts=4)
    s[c].reorder(y, x, i, j)
    for loop, name in {
        row: "blockIdx.y",
        column: "blockIdx.x",
        y: "threadIdx.y",
        x: "threadIdx.x",
    }.items():
        s[c].bind(loop, te.thread_axis(name))
    s[local].compute_at(s[c], x)
    outer, inner = s[local].split(s[local].op.reduce_axis[0], 4)
    s[local].reorder(outer, inner, *s[local].op.axis)
    s[local].unroll(inner)
    for tile in tiles:
        s[tile].compute_at(s[local], outer)
        for axis, name in zip(s[tile].op.axis, ("threadIdx.y", "threadIdx.x"), strict=True):
            s[tile].bind(s[tile].split(axis, 4)[1], name)
    x, y = floats(19, 13), floats(13, 21)
    text = check(s, [a, b, c], [x, y], x @ y)
    assert "allocate A.shared: shared float32[8, 4]" in text
    assert "allocate C.local: local float32[2, 2]" in text
    assert "barrier" in text


@pytest.mark.parametrize("threads", [5, 32, 64])
def test_threads_share_a_tuple_reduction(threads):
    def larger(a, b):
        wins = te.any(a[0] > b[0], te.all(a[0] == b[0], a[1] < b[1]))
        return tuple(te.if_then_else(wins, p, q) for p, q in zip(a, b, strict=True))

    a, k = te.placeholder((3, 150)), te.reduce_axis(150)
    argmax = te.comm_reducer(larger, (-np.inf, 2**62))
    top, place = te.compute((3,), lambda i: argmax((a[i, k], k), axis=k))
    s = te.create_schedule(top)
    partial = s.rfactor(top, s[top].split(k, threads)[1])
    s[top].bind(s[top].op.axis[0], "blockIdx.x")
    s[top].bind(s[top].op.reduce_axis[0], "threadIdx.x")
    s[partial].compute_at(s[top], s[top].op.reduce_axis[0])
    x = floats(3, 150).round()
    assert "combine" in check(s, [a, top, place], [x], x.max(1), x.argmax(1))


def test_vector_loops_move_sixteen_bytes_on_a_gpu():
    a = te.placeholder(1024)
    b = te.compute(1024, lambda i: te.tanh(a[i]))
    s = te.create_schedule(b)
    rest, lanes = s[b].split(b.op.axis[0], 4)
    block, thread = s[b].split(rest, 64)
    s[b].vectorize(lanes)
    s[b].parallel(block)
    s[b].bind(thread, "threadIdx.x")
    check(s, [a, b], [floats(1024)], np.tanh(floats(1024)))
    source = te.build(te.lower(s, [a, b]), "cuda").source
    assert "fetch<4>(" in source
    assert "flush<4>(" in source


def test_a_large_tile_of_results_is_accumulated_in_place():
    a, b, c = product(70, 70, 3)
    s = te.create_schedule(c)
    s[c].reorder(*c.op.reduce_axis, *c.op.axis)
    s[c].vectorize(c.op.axis[1])
    assert "total" not in check(
        s, [a, b, c], [floats(70, 3), floats(3, 70)], floats(70, 3) @ floats(3, 70)
    )


def test_halves_are_summed_in_float32_and_inner_reductions_are_stages():
    a, k = te.placeholder((2, 5000), "float16"), te.reduce_axis(5000)
    b = te.compute((2, 5000), lambda i, j: a[i, j] / te.reduce_sum(a[i, k], axis=k))
    check(
        te.create_schedule(b),
        [a, b],
        [np.ones((2, 5000), np.float16)],
        np.full((2, 5000), 2e-4),
        tolerance=1e-6,
    )
    narrow = te.placeholder(3, "bfloat16")
    twice, out = te.compute(3, lambda i: narrow[i] * 2), np.zeros(3, np.float32)
    te.build(te.lower(te.create_schedule(twice), [narrow, twice]))(np.float32([1, 1.5, 257]), out)
    assert out.tolist() == [2, 3, 512]


def test_a_looked_up_subscript_needs_a_guard():
    table, ids = te.placeholder(5, name="table"), te.placeholder(4, "int32")
    bare = te.compute(4, lambda i: table[ids[i]])
    with pytest.raises(ValueError, match="may have any value"):
        te.lower(te.create_schedule(bare), [table, ids, bare])
    safe = te.compute(
        4, lambda i: te.if_then_else(te.all(ids[i] >= 0, ids[i] < 5), table[ids[i]], -1)
    )
    x = floats(5)
    check(
        te.create_schedule(safe),
        [table, ids, safe],
        [x, np.int32([4, -9, 0, 2**30])],
        [x[4], -1, x[0], -1],
    )


ILLEGAL = {
    "already been split": lambda s, c, d, i, j, k: [s[c].split(i, 2), s[c].split(i, 2)],
    "factor must be from 1": lambda s, c, d, i, j, k: s[c].split(i, 0),
    "not one of its axes": lambda s, c, d, i, j, k: s[d].unroll(k),
    "must be neighbours": lambda s, c, d, i, j, k: s[c].fuse(j, i),
    "reduced loop cannot be fused": lambda s, c, d, i, j, k: s[c].fuse(j, k),
    "named twice": lambda s, c, d, i, j, k: s[c].reorder(i, i),
    "with rfactor": lambda s, c, d, i, j, k: s[c].parallel(k),
    "must be the innermost": lambda s, c, d, i, j, k: s[c].vectorize(i),
    "needs loops of its own": lambda s, c, d, i, j, k: s[c].compute_inline(),
    "all of it must be stored": lambda s, c, d, i, j, k: s[d].compute_inline(),
    "does not read it": lambda s, c, d, i, j, k: s[d].compute_at(s[c], i),
    "is not reduced": lambda s, c, d, i, j, k: s.rfactor(c, i),
    "Do this first": lambda s, c, d, i, j, k: [s[c].unroll(k), s.cache_write(c, "local")],
    "is none of": lambda s, c, d, i, j, k: s[c].bind(i, "warp"),
    "already bound to": lambda s, c, d, i, j, k: [s[c].bind(x, "blockIdx.x") for x in (i, j)],
    "at most 1024 threads": lambda s, c, d, i, j, k: s[c].bind(s[c].fuse(i, j), "threadIdx.x"),
    "copies of the body": lambda s, c, d, i, j, k: s[c].unroll(s[c].fuse(i, j)),
    "only a stage at the root": lambda s, c, d, i, j, k: [
        s[c].parallel(j),
        s[c].compute_at(s[d], d.op.axis[0]),
    ],
    "must bind as many": lambda s, c, d, i, j, k: [
        s[c].bind(j, "threadIdx.x"),
        s[c].compute_at(s[d], d.op.axis[0]),
    ],
    "local memory": lambda s, c, d, i, j, k: s[c].compute_at(
        s[d], s[d].split(d.op.axis[0], 300)[0]
    ),
}


@pytest.mark.parametrize("reason", ILLEGAL)
def test_an_illegal_schedule_is_refused_with_the_reason(reason):
    a, b, c = product(300, 300, 4)
    d = te.compute(c.shape, lambda i, j: c[i, j] + 1, name="D")
    s = te.create_schedule(d)
    with pytest.raises(ValueError, match=reason):
        ILLEGAL[reason](s, c, d, *c.op.axis, *c.op.reduce_axis)
        te.lower(s, [a, b, d])


def test_a_stage_cannot_be_attached_where_another_reader_cannot_see_it():
    a, b, _ = copy_of(4)
    c = te.compute(4, lambda i: b[i, 0], name="C")
    d = te.compute(4, lambda i: b[0, i] + c[i], name="D")
    s = te.create_schedule(d)
    s[b].compute_at(s[d], d.op.axis[0])
    with pytest.raises(ValueError, match='"C" reads it too'):
        te.lower(s, [a, d])


def test_bad_expressions_and_arrays_are_refused():
    a, b, x = copy_of(4)
    k = te.reduce_axis(4)
    for error, reason, element in [
        (ValueError, "read with 1 subscript", lambda i: a[i]),
        (TypeError, "must be an integer", lambda i: a[i / 2, 0]),
        (ValueError, "does not reduce it", lambda i: a[i, k]),
        (ValueError, "reduce_axis", lambda i: te.reduce_sum(a[i, i], axis=i)),
        (TypeError, "neither true nor false", lambda i: max(a[i, i], 0)),
        (TypeError, "an index for each dimension", lambda i, j: 0),
        (ValueError, "limit of 2000", lambda i: sum(a[i, 0] for _ in range(3000))),
        (ValueError, "commutative", lambda i: te.comm_reducer(lambda p, q: p - q, 0)(a[i, k], k)),
        (
            ValueError,
            "identity is none",
            lambda i: te.comm_reducer(lambda p, q: p * q, 0)(a[i, k], k),
        ),
    ]:
        with pytest.raises(error, match=r"test_te.py:\d+: .*" + reason):
            te.compute(4, element)
    with pytest.raises(ValueError, match='placeholder "A", which is not among'):
        te.lower(te.create_schedule(b), [b])
    function = te.build(te.lower(te.create_schedule(b), [a, b]))
    out = np.zeros((4, 8), np.float32)
    function(x.T, out[:, ::2])
    close(out[:, ::2], x.T)
    for error, reason, arrays in [
        (TypeError, "each of \\(A, B\\)", [x]),
        (TypeError, '"A" is float64, not float32', [normal(4, 4), x]),
        (ValueError, '"B" has the shape', [x, out]),
        (ValueError, "shares memory", [x, x]),
        (ValueError, "read-only", [x, np.broadcast_to(x, x.shape)]),
    ]:
        with pytest.raises(error, match=reason):
            function(*arrays)


def test_names_reach_no_source():
    name = 'x"; evil();\n*/ #include <evil>'
    a, k = te.placeholder((3, 3), name=name), te.reduce_axis(3, name)
    b = te.compute(3, lambda i: te.reduce_sum(a[i, k], axis=k), name=name)
    s = te.create_schedule(b)
    s[b].split(k, 2)
    text = check(s, [a, b], [floats(3, 3)], floats(3, 3).sum(1))
    assert not re.search(r"^\*/", text, re.MULTILINE)
    assert all(
        "evil" not in te.build(te.lower(s, [a, b]), target).source for target in ("cpu", "cuda")
    )


def test_processes_share_a_cache_that_heals_and_a_second_use_compiles_nothing(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *-shared*) echo >>{tmp_path}/log;; esac\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    script = "import shardwright as sw\nfor _ in range(2): assert sw.prod([[1, 2], [3, 4]]) == 24"
    env = os.environ | {
        "SHARDWRIGHT_CACHE": str(tmp_path / "cache"),
        "SHARDWRIGHT_CC": str(compiler),
    }

    def compilations():
        processes = [subprocess.Popen([sys.executable, "-c", script], env=env) for _ in range(3)]
        assert [process.wait() for process in processes] == [0] * 3
        return (tmp_path / "log").read_text().count("\n")

    assert [compilations(), compilations()] == [1, 1]
    (entry,) = tmp_path.glob("cache/*/*.so")
    entry.write_bytes(entry.read_bytes()[:500])
    assert compilations() == 2


def test_a_cuda_function_runs_on_a_gpu():
    a, b, c = product(33, 65, 17)
    s = te.create_schedule(c)
    block, thread = s[c].split(s[c].fuse(*c.op.axis), 64)
    s[c].bind(block, "blockIdx.x")
    s[c].bind(thread, "threadIdx.x")
    out = np.zeros(c.shape, np.float32)
    if why := sw.libraries()["blas"].nodes["matmul"]["cuBLASLt"]:
        with pytest.raises(sw.Error, match=r"GPU|CUDA"):
            te.build(te.lower(s, [a, b, c]), "cuda")(floats(33, 17), floats(17, 65), out)
        pytest.skip(why)
    te.build(te.lower(s, [a, b, c]), "cuda")(floats(33, 17), floats(17, 65), out)
    close(out, floats(33, 17) @ floats(17, 65), 1e-4)
