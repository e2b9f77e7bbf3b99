"""Language models: the presets, and those of Hugging Face."""

import dataclasses as _dataclasses
import os as _os
from pathlib import Path as _Path
from typing import Any as _Any

from shardwright import _checks, _core, _graph, _lora

__all__ = ["LanguageModel", "from_pretrained", "preset", "preset_names"]


@_dataclasses.dataclass(frozen=True, eq=False)
class LanguageModel:
    """Its inputs are "tokens" and "targets", int32 [batch, seq]. A target of -100 is ignored.

    Its other fields show what `parallel=` has decided. The graph carries that to `sw.plan`.
    """

    graph: _graph.Graph
    logits: _graph.Tensor
    loss: _graph.Tensor
    devices: int
    num_micro_batches: int
    zero: int = 0
    zero_group: int = 0
    virtual_stages: int = 1
    pipeline_schedule: str = "1f1b"


def preset_names() -> list[str]:
    """The names that `preset` takes."""
    return _core.preset_names()


def preset(
    name: str,
    *,
    batch: int | None = None,
    seq: int | None = None,
    seed: int = 0,
    parallel: str | None = None,
    devices: int | None = None,
    packed: bool = False,
    dropout: float | None = None,
    lora: _lora.LoRA | None = None,
) -> LanguageModel:
    """A preset such as "gpt2-mini", with random weights.

    `parallel` takes what the command's `--parallel` takes, such as "dp=2,tp=2,zero=3", and is the
    default of every plan of the model. A degree of -1 needs `devices`. A `packed` model keeps
    documents apart, and has a third input, "positions": each token's place in its document.
    `dropout` replaces the model's own.
    `lora`'s targets may be named as in `transformers`, and "all-linear" leaves out the head.
    """
    request = _request(batch, seq, seed, parallel, devices, packed, dropout, lora)
    return _model(*_core.preset(_checks.text(name, "name"), request))


def from_pretrained(
    name: "str | _os.PathLike[str]",
    *,
    batch: int | None = None,
    seq: int | None = None,
    seed: int = 0,
    parallel: str | None = None,
    devices: int | None = None,
    packed: bool = False,
    dropout: float | None = None,
    lora: _lora.LoRA | None = None,
    revision: str | None = None,
    tokenizer: "str | _os.PathLike[str] | None" = None,
) -> LanguageModel:
    """A GPT-2, Llama, Mistral, Qwen2 or Qwen3, from its folder or its name on the Hugging Face hub.

    The weights stay in their files until a job starts, and each rank then reads its share. A bare
    config.json gives random weights. `revision` is a branch, a tag or a commit on the hub.
    `tokenizer` is the folder of one that adds tokens to the model's; the embeddings and the head
    grow to its size. The other arguments are those of `preset`.
    """
    request = _request(batch, seq, seed, parallel, devices, packed, dropout, lora)
    path = _checks.path(name, "name")
    tokenizer_path = "" if tokenizer is None else _checks.path(tokenizer, "tokenizer")
    if revision is not None:
        _checks.text(revision, "revision")
    hub_name = ""
    if isinstance(name, str) and not _Path(name).exists() and not name.endswith(".json"):
        from shardwright import _hub  # The command runs it, so the package must not import it.

        hub_name, path = name, _checks.path(_hub.fetch(name, revision=revision), "name")
    elif revision is not None:
        raise ValueError(f'a revision is for a model on the hub, which "{name}" is not')
    return _model(*_core.pretrained(path, hub_name, request, revision or "", tokenizer_path))


def _request(
    batch: int | None,
    seq: int | None,
    seed: int,
    parallel: str | None,
    devices: int | None,
    packed: bool,
    dropout: float | None,
    lora: _lora.LoRA | None,
) -> _core.ModelRequest:
    return _core.ModelRequest(
        None if batch is None else _checks.integer(batch, "batch"),
        None if seq is None else _checks.integer(seq, "seq"),
        _checks.integer(seed, "seed", signed=False),
        None if parallel is None else _checks.text(parallel, "parallel"),
        0 if devices is None else _checks.integer(devices, "devices", 31, signed=False),
        _checks.flag(packed, "packed"),
        None if dropout is None else _checks.real(dropout, "dropout"),
        None if lora is None else _checks.instance(lora, _lora.LoRA, "lora")._to_core(),
    )


def _model(logits: _core.Tensor, loss: _core.Tensor, *options: _Any) -> LanguageModel:
    graph = _graph.of(loss.graph)
    return LanguageModel(graph, graph._tensor(logits), graph._tensor(loss), *options)
