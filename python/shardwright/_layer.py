"""Marks for a group of primitives."""

from typing import Self

from shardwright import _checks, _core
from shardwright._handle import Handle
from shardwright._location import located


class Layer(Handle[_core.Layer]):
    """Marks for all the primitives made inside `Graph.scope(name, layer)`.

    They are read when planning. A primitive's own marks beat its layer's, and an inner layer's beat
    an outer one's.
    """

    def __init__(self) -> None:
        self._handle = _core.Layer()

    @located
    def set_stage(self, stage: int) -> Self:
        """Puts the layer in that stage of the pipeline, counted from 0."""
        self._handle.set_stage(_checks.integer(stage, "a layer's stage", 32))
        return self

    @located
    def recompute(self, mode: bool = True) -> Self:
        """Turns on activation checkpointing for the layer.

        It saves only its inputs, and recomputes all else in the backward pass.
        """
        self._handle.recompute(_checks.flag(mode, "a layer's recompute mode"))
        return self
