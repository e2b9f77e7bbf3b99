"""Functions of one operand, choices and casts."""

import math

import torch
from cases.case import Class, case, data, positive, real, tied, whole
from torch.nn import functional

SPECIAL = torch.tensor([0, -1, math.inf, -math.inf, math.nan], dtype=torch.float64)
ANYWHERE = "neg abs square sign floor ceil round trunc exp expm1 sin cos atan tanh erf sigmoid"
ACTIVATIONS = "relu relu6 logsigmoid silu mish leaky_relu elu softplus gelu"

CASES = [
    *(case(getattr(torch, name), name, real(3, 5)) for name in ANYWHERE.split()),
    *(
        case(getattr(torch, name), name, positive(3, 5))
        for name in ("reciprocal", "sqrt", "rsqrt", "log", "log1p", "log2", "log10")
    ),
    *(case(getattr(functional, name), name, real(3, 5, scale=4)) for name in ACTIVATIONS.split()),
    *(case(getattr(torch, name), name, tied(9)) for name in ("abs", "relu", "sign")),
    *(
        case(getattr(torch, name), name, whole(9))
        for name in ("abs", "relu", "sign", "floor", "sin")
    ),
    *(case(getattr(torch, name), name, SPECIAL) for name in ("isnan", "isinf", "isfinite")),
    case(torch.isfinite, "isfinite", whole(5)),
    case(torch.tan, "tan", real(3, 5, scale=0.5)),
    case(torch.round, "round", torch.tensor([0.5, 1.5, 2.5, -0.5], dtype=torch.float64)),
    case(torch.logical_not, "logical_not", tied(9).detach()),
    case(torch.bitwise_not, ".__invert__", whole(9, dtype=torch.int8)),
    case(torch.bitwise_not, ".__invert__", whole(9) > 0),
    case(lambda x: functional.relu6(x + 3) / 6, "hardsigmoid", real(3, 5, scale=4)),
    case(functional.hardswish, "hardswish", real(3, 5, scale=4)),
    case(functional.logsigmoid, "log_sigmoid", real(9, scale=512)),
    case(lambda x: functional.softplus(x, 2, 3), "softplus", real(9, scale=2), beta=2, threshold=3),
    case(lambda x: functional.elu(x, 0.5), "elu", tied(9), 0.5),
    case(lambda x: functional.leaky_relu(x, 0.2), Class("LeakyReLU", 0.2), tied(9)),
    case(lambda x: functional.gelu(x, approximate="tanh"), Class("GeLU"), real(3, 5)),
    case(torch.where, "where", data(3, 1) > 0, real(3, 4), real(4)),
    case(lambda c, x: torch.where(c, x, 0.5), "where", data(3, 4) > 0, real(4), 0.5),
    case(lambda c: torch.where(c, 1, 0), "where", data(5) > 0, 1, 0),
    case(lambda x, m: x.masked_fill(m, -9), ".masked_fill", real(3, 4), data(4) > 0, -9),
    case(lambda x: x.clamp(-1, 1), "clip", tied(3, 4), -1, 1),
    case(lambda x: x.clamp(max=0.5), ".clamp", whole(9), max=0.5),
    case(torch.clamp, "clamp", real(3, 4), real(4, shift=-1), positive(3, 1)),
    case(lambda x: x.int(), ".astype", data(9) * 4, torch.int32),
    case(lambda x: x.to(torch.uint8), "cast", whole(9, low=-300, high=300), torch.uint8),
    case(lambda x: x.bool(), ".bool", tied(9).detach()),
    case(lambda x: x.half(), ".half", real(9)),
    case(lambda x: x.detach(), "stop_gradient", data(3, 4)),
    case(torch.zeros_like, "zeros_like", data(3, 4)),
    case(lambda x: torch.ones_like(x).int(), "ones_like", data(3, 4), dtype=torch.int32),
    case(lambda x: torch.full_like(x, 7), "full_like", whole(3, 4), 7),
]
