"""Each op of two operands, with tensors and with a number on either side."""

import torch
from cases.case import Case, Class, case, positive, real, tied, whole


def with_numbers(name: str, oracle, x: torch.Tensor, number: float) -> list[Case]:
    def beside(x):
        return torch.tensor(number, dtype=torch.result_type(x, number))

    return [
        case(lambda x: oracle(x, beside(x)), name, x, number),
        case(lambda x: oracle(beside(x), x), name, number, x),
    ]


CASES = [
    case(
        torch.add, "add", whole(5, dtype=torch.uint8, low=0, high=255), whole(5, dtype=torch.int8)
    ),
    case(torch.add, "add", whole(5) > 0, whole(5) > 0),
    case(torch.mul, "mul", real(5), whole(5)),
    case(torch.mul, Class("Mul"), real(5), real()),
    case(lambda x: x * 2.5, Class("Mul"), real(5), 2.5),
    case(lambda x: x * 2.5, Class("MulScalar", 2.5), whole(5)),
    case(lambda x: x * 100, ".__mul__", whole(5, dtype=torch.int8), 100),
    case(lambda x: 1 - x.long(), ".__rsub__", whole(5) > 0, 1),
    case(torch.div, ".__truediv__", whole(5), whole(5, low=1)),
    case(torch.floor_divide, ".__floordiv__", whole(9), whole(9, low=-4, high=0)),
    case(torch.remainder, ".__mod__", whole(9), whole(9, low=-4, high=0)),
    case(torch.pow, ".__pow__", whole(9), whole(9, low=0, high=4)),
    case(lambda x: x**2, "pow", tied(9), 2),
    case(lambda x: x**3, "pow", real(9), 3),
    case(lambda x: x**0, "pow", tied(9), 0),
    case(torch.maximum, "maximum", tied(9), tied(9)),
    case(torch.minimum, "minimum", tied(9), tied(9)),
    case(torch.add, "add", real(5).detach().half(), real(5).detach().bfloat16()),
    case(lambda x: x * 0.1, "mul", real(5).detach().bfloat16(), 0.1),
]
for name, oracle in {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "remainder": torch.remainder,
    "pow": torch.pow,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "atan2": torch.atan2,
}.items():
    CASES.append(case(oracle, name, positive(3, 1, 4), positive(2, 1)))
    CASES += with_numbers(name, oracle, positive(2, 5), 1.5)

for name in ("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"):
    CASES.append(case(getattr(torch, name), name, tied(3, 4).detach(), whole(4, low=-2, high=2)))
    CASES += with_numbers(name, getattr(torch, name), whole(9, low=-2, high=3), 1)
for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    CASES.append(case(getattr(torch, name), name, whole(3, 4, dtype=torch.int16), whole(4)))
    CASES.append(case(getattr(torch, name), name, whole(9) > 0, whole(9) > 0))
    CASES += with_numbers(name, getattr(torch, name), whole(9), 5)
