"""Low-rank adapters, as a rewrite of a graph."""

import dataclasses
from collections.abc import Sequence
from typing import Any, overload

from shardwright import _checks, _core, _graph
from shardwright._graph import Tensor, tensors


@dataclasses.dataclass(frozen=True)
class LoRA:
    """Freezes a graph, and turns each x @ W into x @ W + dropout(x) @ A @ B * alpha / rank.

    `alpha` is by default twice the rank. `targets` are shell patterns for the ends of the weights'
    names. The default, which "all-linear" also names, is every trainable matrix that is used only
    as the right operand of matmuls. For "up.weight", the new parameters are "up.lora_a" and
    "up.lora_b", which starts at zero. A table that is named gets an adapter for its look-ups, whose
    A starts at zero and has no dropout; a head tied to it is named apart, after its matmul.
    """

    rank: int = 8
    alpha: float | None = None
    dropout: float = 0.0
    targets: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        self._to_core()

    def _to_core(self) -> _core.Lora:
        alpha = 0 if self.alpha is None else _checks.real(self.alpha, "alpha")
        if self.alpha is not None and alpha <= 0:
            raise ValueError(f"alpha must be above 0, not {alpha}")
        targets = [self.targets] if isinstance(self.targets, str) else self.targets
        return _core.Lora(
            _checks.integer(self.rank, "rank"),
            alpha,
            _checks.real(self.dropout, "dropout"),
            [_checks.text(each, "each of targets") for each in _checks.items(targets, "targets")],
        )

    @overload
    def __call__(self, outputs: Tensor) -> Tensor: ...
    @overload
    def __call__(self, outputs: Sequence[Tensor]) -> list[Tensor]: ...
    def __call__(self, outputs: Any) -> Tensor | list[Tensor]:
        """The same tensors in a new graph with the adapters. It shares the old one's marks."""
        given = tensors([outputs] if isinstance(outputs, Tensor) else outputs, "outputs")
        handles = _core.add_lora([tensor._handle for tensor in given], self._to_core())
        made = [_graph.of(handle.graph)._tensor(handle) for handle in handles]
        return made[0] if isinstance(outputs, Tensor) else made
