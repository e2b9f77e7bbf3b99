"""Reductions written as C, against NumPy and arithmetic."""

import contextlib
import itertools
import random
import warnings

import numpy as np
import pytest
from common import TYPES, close, normal, sweep

import shardwright as sw

NAMES = ["all", "any", "sum", "prod", "mean", "count_nonzero", "nanmean", "nanvar", "nanstd"]
AXES = [None, *(axes for n in range(4) for axes in itertools.combinations(range(3), n))]
TRUTHS = [f"{letter}->?" for letter in "?BhHiIlLqQefd"]
COUNTS = [f"{letter}->l" for letter in "?BhHiIlLqQefd"]
IN_FLOAT = ("e->e", (None, None, None, "float"))
TOTALS = [
    "?->l",
    "B->L",
    "h->l",
    "H->L",
    "i->l",
    "I->L",
    "l->l",
    "L->L",
    "q->q",
    "Q->Q",
    IN_FLOAT,
    "f->f",
    "d->d",
]
SUM = ("in0", "a + b", "out0 = a", None)


def make(routine, identity=None, signatures=("d->d",), preamble=""):
    return sw.create_reduction_func("mine", signatures, routine, identity, preamble)


def sample(dtype, *shape):
    x = normal(*shape) * 1.5
    if "float" in dtype:
        x.flat[1::11] = np.nan
        return np.where(abs(x) < 0.3, 0, x).astype(np.float32 if dtype == "bfloat16" else dtype)
    return x.round().astype(np.int64).astype(dtype)


def expect(name, actual, x, axis, dtype=None, **options):
    """NumPy's type, and its value in float64."""
    function = getattr(np, name)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        own = np.asarray(function(x, axis=axis, **options))
        wide = (
            function(x.astype(np.float64), axis=axis, **options) if own.dtype.kind == "f" else own
        )
    assert (actual.dtype, np.shape(actual)) == (own.dtype, own.shape), (name, axis)
    if own.dtype.kind != "f":
        np.testing.assert_array_equal(actual, own)
    else:
        tolerance = 2.0**-8 if dtype == "bfloat16" else max(np.finfo(own.dtype).eps, 1e-13)
        np.testing.assert_allclose(actual, wide, tolerance, tolerance, err_msg=f"{name} {axis}")


def test_truth_tests_as_cupy_writes_them():
    every = make(("in0", "a & b", "out0 = a", "bool"), "true", TRUTHS)
    some = make(("in0", "a | b", "out0 = a", "bool"), "false", TRUTHS)
    x = np.array([[0.5, 2, np.nan], [0, 256, 0], [0, 0, 0]])
    assert every(x, axis=1).tolist() == [True, False, False]
    assert some(x, axis=1, keepdims=True).tolist() == [[True], [True], [False]]
    assert (every(x[:0]), some(x[:0])) == (True, False)
    assert every(np.int8([2, 4]))


def test_a_mean_sees_the_counts_and_a_signature_its_own_routine():
    mean = make(
        ("in0", "a + b", "out0 = a / (_in_ind.size() / _out_ind.size())", None),
        None,
        ["?->d", "i->d", IN_FLOAT, "f->f"],
    )
    x = np.arange(12, dtype=np.int32).reshape(3, 4)
    close(mean(x, axis=0), x.mean(0))
    with pytest.raises(ValueError, match="no identity"):
        mean(x[:0], axis=0)
    halves = make(("in0", "a + b", "out0 = a / _in_ind.size()", None), None, [IN_FLOAT])
    assert halves(np.full(100_000, 3, np.float16)) == np.float16(3)


def test_a_narrow_sum_wraps_and_other_types_are_refused():
    narrow = make(SUM, None, ("b->b",))
    x = np.full((3, 100), 100, np.int8)
    assert narrow(x, axis=1).tolist() == x.sum(1, dtype=np.int8).tolist()
    for arguments in ({"a": x.astype(np.uint8)}, {"a": x, "dtype": "float32"}):
        with pytest.raises(TypeError, match="none of its signatures"):
            narrow(**arguments)


def test_counting_before_and_after_the_sum():
    after = make(("in0", "a + b", "out0 = (a != 0)", None), 0, COUNTS)
    before = make(("in0 != 0", "a + b", "out0 = a", None), 0, COUNTS)
    x = np.array([3, 0, 5, 7])
    assert (int(after(x)), int(after(0 * x)), int(before(x)), int(before(x / 100))) == (1, 0, 3, 3)


def test_sums_and_products_take_the_first_signature_that_is_safe():
    total, product = make(SUM, 0, TOTALS), make(("in0", "a * b", "out0 = a", None), 1, TOTALS)
    for dtype, wanted in {
        "bool": "int64",
        "uint8": "uint64",
        "int8": "int64",
        "float16": "float16",
    }.items():
        x = np.array([1, 2, 3]).astype(dtype)
        assert (total(x).dtype, total(x), product(x)) == (wanted, x.sum(), x.prod())
    assert product(np.zeros((0, 2)), axis=0).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", sweep(TYPES, quick=["bool", "int8", "bfloat16", "float64"]))
def test_every_type_and_set_of_axes_across_ranks(dtype):
    """Three ranks along a dimension of two leave one of them nothing."""
    g, x = sw.Graph(), sample(dtype, 2, 5, 3)
    given = g.input("x", x.shape, dtype)
    x = sw.forward(given, {"x": x})
    cases = list(itertools.product(NAMES, AXES))

    cuts = itertools.cycle([(3, 2, 1), (1, 3, 2), (2, 1, 3), (1, 1, 1)])
    outputs = [
        getattr(sw, name).primitive(axis).shard((next(cuts),))(given) for name, axis in cases
    ]
    for (name, axis), actual in zip(cases, sw.forward(outputs, {"x": x}, devices=6), strict=True):
        expect(name, actual, x, axis, dtype)


@pytest.mark.parametrize("name", sweep(NAMES, quick=["any", "sum", "nanvar"]))
def test_arrays_that_are_strided_empty_or_large(name):
    function, x = getattr(sw, name), sample("float32", 6, 5, 8)
    for view, axis in [
        (x[::2, :, 1::3].T, (0, 2)),
        (x[::-1], -1),
        (np.broadcast_to(x[0, 0], (3, 8)), 0),
        (sample("int16", 4, 3).astype(">i2"), None),
        (x[:0], 0),
        (x[:0], 1),
        (x[0, 0, 0], None),
        (1 + sample("float64", 70_000) / 1000, None),
        (1 + sample("float64", 300, 9) / 1000, 0),
    ]:
        expect(name, function(view, axis=axis, keepdims=True), view, axis, keepdims=True)


def test_out_dtype_and_ddof():
    x = sample("float64", 4, 5)
    out = np.zeros((2, 5), np.float32)
    assert sw.nanmean(x, 0, out=out[1]) is not None
    close(out[1], np.nanmean(x, 0), 1e-6)
    close(sw.nanstd(x, 1, ddof=1), np.nanstd(x, 1, ddof=1))
    assert np.isnan(sw.nanvar(x, 0, ddof=4)).all()
    close(sw.nanvar(x + 1e9), np.nanvar(x), 1e-6)
    assert sw.sum(np.int8([100, 100]), dtype=np.int8) == -56
    assert sw.sum([1.5, 2.75], dtype="f") == np.float32(4.25)
    assert sw.sum(np.uint64([2**63, 5])) == 2**63 + 5
    with pytest.raises(ValueError, match="out has the shape"):
        sw.sum(x, 0, out=out)
    for axis, reason in {2: "outside", (0, -2): "twice"}.items():
        with pytest.raises(ValueError, match=reason):
            sw.sum(x, axis)


@pytest.mark.parametrize(
    ("combine", "identity", "expected"),
    [
        ("max(a, b)", None, lambda x: x.max(0)),
        ("a > b ? a : b", None, lambda x: x.max(0)),
        ("a > b ? a : b", -2, lambda x: x.max(0, initial=-2)),
        ("a + b", 5, lambda x: x.sum(0) + 5),
        ("a * b", 3, lambda x: x.prod(0) * 3),
        ("hypot(a, b)", 0, lambda x: np.hypot.reduce(x, 0, initial=0)),
    ],
)
def test_an_identity_counts_once_under_any_layout(combine, identity, expected):
    function, x = make(("in0", combine, "out0 = a", None), identity), -1 - abs(normal(4, 5))
    close(function(x, 0), expected(x))
    close(function(x[:1], 0), expected(x[:1]))
    y = function.primitive(0).shard(((3, 1),))(sw.Graph().input("x", x.shape, "float64"))
    close(sw.forward(y, {"x": x}, devices=3, num_micro_batches=2), expected(x))


def test_a_cut_reduction_gathers_only_where_no_collective_combines():
    def kinds(function):
        y = function.primitive(1).shard(((1, 4),))(sw.Graph().input("x", (8, 64)))
        return {each.kind for each in sw.plan(y, devices=4).collectives()}

    assert kinds(sw.nanmean) == kinds(sw.any) == {"all_reduce"}
    assert kinds(sw.prod) == {"all_gather"}


def test_gradients_through_a_combining_function():
    x = normal(3, 5)
    x[1, 2] = 0
    w = sw.Graph().parameter("w", x)
    loss = sw.prod.primitive(1).shard(((1, 2),))(w).sum() + sw.nanvar(w)
    plan = sw.plan(loss, sw.optim.SGD(), devices=2)
    plan.verify()
    others = np.stack([np.delete(x, k, 1).prod(1) for k in range(5)], 1)
    with sw.launch(plan, "cpu") as job:
        close(job.gradients({})["w"], others + 2 * (x - x.mean()) / x.size)


def test_expressions_mean_what_they_do_in_c():
    preamble = "\ufeff// Helpers\r\n"
    preamble += "template <typename T> __device__ T twice(const T& x) { return x + x; }\r\n"
    preamble += "/* and */ inline long cut(double x) { return twice(x); }"
    for text, expected in {
        "in0 / 2 * 10 + in0 % 2": -31,
        "in0 / 2.0": -3.5,
        "(in0 >> 1) + (1 << 4) + (0x10 | 010)": 36,
        "in0 < 1u": 0,
        "(unsigned char)in0 + static_cast<int>(2.9) + int(-2.9)": 249,
        "!in0 || ~in0 == 6 && -in0 > 0 ? 1e1f : .5": 10,
        "twice(in0) + cut(1.3)": -12,
        "round(-2.5) + rint(2.5) + fmod(-7.5, 2) + fmax(NAN, 1) + std::abs(in0)": 5.5,
        "pow(in0, 2) + log2(8) + sqrtf(4) + isinf(-INFINITY)": 55,
    }.items():
        close(make((text, "a + b", None, None), 0, ["i->d"], preamble)(np.int32([-7])), expected)


@pytest.mark.parametrize(
    ("routine", "preamble", "reason"),
    [
        (("in0 + ", "a + b"), "", "the map, at column 7: expected a value"),
        (("in0", "a + c"), "", 'combining expression, at column 5: "c" is not known'),
        (("in0", 'a + b); system("x"'), "", "at column 16: '\"' has no meaning"),
        (("in0", "a & b"), "", "at column 3: and takes bools or integers"),
        (("in0", "a + b", "a"), "", 'final map, at column 1: expected "out0"'),
        (("in0", "a + b", None, "quad"), "", "at column 1: expected a type"),
        (("{in0, 1}", "a + b"), "", "gives 2 value"),
        (("in0", "a[1]"), "", "at column 3: a part is a constant from 0 to 0"),
        (("in0", "a + b * b"), "", "must be commutative"),
        (("in0", "(a + b) / 2"), "", "the grouping of three values matters"),
        (
            ("in0", "a + b"),
            "\nint f(int x) { return f(x); }",
            'line 2, column 23: there is no function "f"',
        ),
        (("in0", "a + b"), "#include <x>", "the preamble, at column 1"),
        (("(" * 30_000 + "in0", "a + b"), "", "at column 101: it is nested past the limit of 100"),
        (("in0" + "+in0" * 5000, "a + b"), "", "limit of 2000"),
        (("in0 " * 20_000, "a + b"), "", "limit of 65536 bytes"),
        (
            ("f40(in0)", "a + b"),
            "int f0(int x) { return x; }"
            + "".join(f"int f{n + 1}(int x) {{ return f{n}(x) + f{n}(x); }}" for n in range(40)),
            "limit of 100000",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_fault_is_given_with_its_column(routine, preamble, reason):
    with pytest.raises(ValueError, match="mine for d->d: ") as error:
        make((*routine, None, None)[:4], 0, preamble=preamble)
    assert reason in str(error.value)


def test_the_parser_refuses_or_accepts_any_text():
    words = "in0 a b f 1 0 2.5f 0x 1e 9999999999999999999999 ( ) ( ) { } [ ] , ;"
    words += " ? : . + - * / % << >> & | ^ ~ ! < == && ="
    words = [
        *words.split(),
        "long",
        "float",
        "auto",
        "return",
        "pow",
        "max",
        "/*",
        "//",
        "\n",
        "\0",
        "\u00e9",
        "_in_ind.size()",
    ]
    sound = [
        "f ( in0 , 1 ) > 0 ? ( long ) in0 % 2 : - 1",
        "max ( a , b )",
        "out0 = { a , a << 2 } [ 1 ] / _in_ind.size()",
        "long",
        "0",
        "template < class T > T f ( T x , auto y ) { return pow ( x , y [ 0 ] ) ; }",
    ]
    dice, accepted = random.Random(0), 0
    for _ in range(20_000):
        texts = [text.split() for text in sound]
        text = dice.choice(texts)
        for _ in range(dice.randint(1, 3)):
            place = dice.randint(0, len(text))
            text[place : place + dice.randint(0, 2)] = dice.choices(words, k=dice.randint(0, 3))
        *routine, identity, preamble = map(" ".join, texts)
        with contextlib.suppress(ValueError):
            make(routine, identity, ["i->l"], preamble)
            accepted += 1
    assert 500 < accepted < 10_000
