import math
import operator

import numpy as np
import pytest
from common import TYPES, close, normal

import shardwright as sw
from shardwright import ops

COMPARISONS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne]


@pytest.mark.parametrize(
    ("dtype", "values", "number", "expected"),
    [
        ("int32", [2, 3], 2.5, [True, False]),
        ("uint8", [0, 200], -1, [False, False]),
        ("int8", [-128, 127], 200, [True, True]),
        ("int64", [2**53, 2**53 + 1], 2.0**53, [True, False]),
        ("float32", [0.1], 0.1, [True]),
        ("float32", [math.nan, 1], 1.0, [False, True]),
        ("bool", [False, True], 0.5, [True, False]),
    ],
)
def test_every_spelling_compares_with_a_number(dtype, values, number, expected):
    g = sw.Graph()
    x = g.input("x", len(values), dtype)
    results = [x <= number, number >= x, x.le(number), x.less_equal(other=number)]
    results += [ops.le(x, number), ops.less_equal(input=x, other=number)]
    results += [ops.LessEqualScalar()(x, number), ops.LessEqualScalar(number)(x)]
    results += [ops.LessEqual().shard(((1,), ()))(x, number)]
    assert str(g).count("= LessEqualScalar(") == len(results)
    assert len(str(g).splitlines()) == 1 + len(results)
    for found in sw.forward(results, {"x": np.array(values, dtype)}):
        assert (found.dtype, found.tolist()) == (np.bool_, expected)


@pytest.mark.parametrize("dtype", TYPES[:9])
def test_integers_compare_as_pythons_do(dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = [low, low + 1, 0, 1, high - 1, high]
    numbers = [
        low,
        high,
        float(high),
        float(low) - 1,
        -1,
        2**64 - 1,
        0.5,
        -0.5,
        -math.inf,
        math.nan,
        True,
    ]
    x = sw.Graph().input("x", 6, dtype)
    cases = [(compare, number) for compare in COMPARISONS for number in numbers]
    found = sw.forward(
        [compare(x, number) for compare, number in cases], {"x": np.array(values, dtype)}
    )
    for (compare, number), result in zip(cases, found, strict=True):
        assert result.tolist() == [compare(value, number) for value in values], (compare, number)


@pytest.mark.parametrize("dtype", TYPES[9:])
def test_a_number_is_rounded_to_a_floats_type(dtype):
    x = sw.Graph().input("x", 3, dtype)
    found = sw.forward([compare(x, 0.1) for compare in COMPARISONS], {"x": [0.09, 0.1, 0.11]})
    assert [one.tolist() for one in found] == [[f(n, 0) for n in (-1, 0, 1)] for f in COMPARISONS]


def test_two_tensors_of_any_types_compare():
    g = sw.Graph()
    left = [g.constant([0, 1, 1], dtype) for dtype in TYPES]
    right = [g.constant([1, 1, 0], dtype) for dtype in TYPES]
    results = [a <= b for a in left for b in right]
    assert {result.primitive.name for result in results} == {"LessEqual"}
    assert {tuple(found) for found in sw.forward(results)} == {(True, True, False)}


def test_the_scalar_form_keeps_no_copy():
    x = sw.Graph().input("x", 1 << 20, "int8")
    assert sw.plan(x <= 2.5).peak_bytes == 2 << 20


def test_a_misfit_lists_the_overloads():
    x = sw.Graph().input("x", 2)
    for call in (lambda: ops.less_equal(x, "2"), lambda: x.le(None), lambda: x <= [1]):
        with pytest.raises(
            TypeError, match=r"^test_overloads.py:\d+: .* fits no overload"
        ) as error:
            call()
        assert "(x: Tensor, other: Tensor)" in str(error.value)
        assert "(x: Tensor, other: number)" in str(error.value)


def test_operators_take_numbers_and_arrays_on_either_side():
    values, array = abs(normal(2, 3)) + 0.5, abs(normal(3)) + 0.5
    x = sw.Graph().input("x", (2, 3), "float64")
    names = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt"]

    def results(x):
        sides = [pair for other in (1.5, np.float64(2), array) for pair in ((x, other), (other, x))]
        return [getattr(operator, name)(*pair) for name in names for pair in sides] + [
            x @ array,
            array @ x.T,
        ]

    for found, expected in zip(sw.forward(results(x), {"x": values}), results(values), strict=True):
        assert found.dtype == expected.dtype
        close(found, expected)


def test_a_number_that_an_integer_type_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="int8 cannot hold the number"):
        ops.maximum(sw.Graph().input("x", 2, "int8"), 200)


def test_indexing_matches_numpy():
    random = np.random.default_rng(0)
    values = np.arange(120).reshape(2, 3, 4, 5)
    x = sw.Graph().input("x", values.shape, "int64")
    bounds = [None, None, -9, -2, -1, 0, 1, 3, 9]
    makers = [
        lambda: int(random.integers(-2, 2)),
        lambda: slice(
            random.choice(bounds), random.choice(bounds), random.choice([None, -2, -1, 2])
        ),
        lambda: random.integers(-2, 2, [(3,), (2, 1)][random.integers(2)]),
        lambda: None,
    ]
    keys = []
    for _ in range(120):
        key = [makers[i]() for i in random.integers(4, size=random.integers(5))]
        if random.random() < 0.3:
            key.insert(random.integers(len(key) + 1), ...)
        keys.append(tuple(key))
    found = sw.forward([x[key] for key in keys], {"x": values}, devices=2)
    for key, result in zip(keys, found, strict=True):
        np.testing.assert_array_equal(result, values[key], str(key), strict=True)
