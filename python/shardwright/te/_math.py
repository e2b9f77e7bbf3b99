"""Functions of expressions, as NumPy has them."""

from collections.abc import Callable

from shardwright.te._expr import Expr, ExprLike, call


def _unary(name: str) -> Callable[[ExprLike], Expr]:
    return lambda x: call(name, x)


def _binary(name: str) -> Callable[[ExprLike, ExprLike], Expr]:
    return lambda a, b: call(name, a, b)


abs = _unary("abs")
atan = _unary("atan")
ceil = _unary("ceil")
cos = _unary("cos")
erf = _unary("erf")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
isnan = _unary("isnan")
log = _unary("log")
log1p = _unary("log1p")
round = _unary("round")
rsqrt = _unary("rsqrt")
sigmoid = _unary("sigmoid")
sin = _unary("sin")
sqrt = _unary("sqrt")
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc")
atan2 = _binary("atan2")
maximum = _binary("maximum")
minimum = _binary("minimum")
pow = _binary("pow")
