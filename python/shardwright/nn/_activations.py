"""Layers with no parameters."""

from shardwright.nn._leaf import Leaf


class Identity(Leaf):
    """Returns x. Marking it puts a sharding constraint on a tensor."""

    def __init__(self) -> None:
        super().__init__("Identity")


class ReLU(Leaf):
    """max(x, 0)."""

    def __init__(self) -> None:
        super().__init__("ReLU")


class SiLU(Leaf):
    """x * sigmoid(x)."""

    def __init__(self) -> None:
        super().__init__("SiLU")


class Sigmoid(Leaf):
    """1 / (1 + exp(-x))."""

    def __init__(self) -> None:
        super().__init__("Sigmoid")


class Tanh(Leaf):
    """tanh(x)."""

    def __init__(self) -> None:
        super().__init__("Tanh")


class GELU(Leaf):
    """The Gaussian error linear unit. `approximate` is "none" or "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__("GeLU", approximate=approximate)


class Softmax(Leaf):
    """Softmax along dimension `dim`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__("Softmax", axis=dim)


class Dropout(Leaf):
    """Zeroes each element with probability `p`, in training steps alone."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__("Dropout", p=p)


class Flatten(Leaf):
    """Joins the dimensions from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__("Flatten", start_dim=start_dim, end_dim=end_dim)
