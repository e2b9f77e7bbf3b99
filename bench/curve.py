"""Trains beside PyTorch from the same weights on the same text, and compares the losses.

    python bench/curve.py gpt2-124m --device cuda

Both compute in bfloat16 on a GPU and in float32 on the CPU. The text is the source of Python's own
library, a byte to a token. The status is 1 if the last losses differ by more than 1%.
"""

import argparse
import json
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import torch
from ours import LEARNING_RATE, PROGRAMS, Trainer
from torch import Tensor
from torch_step import LanguageModel
from workloads import WORKLOADS, Workload

TOLERANCE = 0.01


def first_weights(trainer: Trainer) -> dict[str, Tensor]:
    """From the checkpoint of a step that changes nothing. A GPU host may lack `safetensors`."""
    weights = {}
    for path in trainer.train(1, "--lr", "0").out.glob("checkpoints/*/*.safetensors"):
        file = np.memmap(path, mode="r")
        start = 8 + int(file[:8].view("<u8")[0])
        for key, entry in json.loads(file[8:start].tobytes()).items():
            name = key.partition("[")[0]
            if "shape" in entry and ":" not in name:
                begin, end = entry["data_offsets"]
                values = file[start + begin : start + end].view("<f4")
                weights[name] = torch.tensor(values.reshape(entry["shape"]))
    return weights


def peer_weights(ours: dict[str, Tensor], workload: Workload) -> dict[str, Tensor]:
    """The peer stores its matrices transposed, and joins some that are apart in Llama."""
    gpt2 = workload.is_gpt2
    layers = {
        "qkv": ["attn.qkv"] if gpt2 else ["attn.q", "attn.k", "attn.v"],
        "out": ["attn.out"],
        "up": ["mlp.up"] if gpt2 else ["mlp.gate", "mlp.up"],
        "down": ["mlp.down"],
    }
    weights = {name: value for name, value in ours.items() if "norm" in name}
    weights["tokens.weight"] = ours["embed.weight"]
    if gpt2:
        weights["positions"] = ours["positions.weight"]
    for block in (f"blocks.{number}" for number in range(workload.layers)):
        for layer, parts in layers.items():
            for kind in ("weight", "bias") if gpt2 else ("weight",):
                joined = torch.cat([ours[f"{block}.{part}.{kind}"] for part in parts], -1)
                weights[f"{block}.{layer}.{kind}"] = joined.t()
    return weights


def peer_losses(trainer: Trainer, steps: int, warm_up: int) -> list[float]:
    w, device = trainer.workload, trainer.device
    weights = peer_weights(first_weights(trainer), w)
    command = [PROGRAMS / "batches", trainer.data, w.vocab, w.seq, w.batch, steps]
    raw = subprocess.check_output(list(map(str, command)))
    batches = torch.tensor(np.frombuffer(raw, np.int32)).long().view(steps, 2, w.batch, w.seq)
    with torch.device(device):
        model = LanguageModel(w)
    model.load_state_dict(weights | dict(model.named_buffers()))
    optimizer = torch.optim.AdamW(model.parameters(), 0, (0.9, 0.95), 1e-8, 0.1, fused=True)
    losses = []
    for step, (tokens, targets) in enumerate(batches.to(device), 1):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / warm_up, 1)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(tokens, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--json", type=Path, help="also write the losses here")
    options = parser.parse_args()
    steps, warm_up = options.steps, max(options.steps // 5, 1)

    with tempfile.TemporaryDirectory(prefix="shardwright-bench-") as folder:
        trainer = Trainer(WORKLOADS[options.workload], options.device, Path(folder))
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        np.save(trainer.data, np.frombuffer(b"".join(map(Path.read_bytes, sources)), np.uint8))
        ours = trainer.train(steps, "--warmup-steps", str(warm_up)).losses
        peer = peer_losses(trainer, steps, warm_up)

    gaps = [abs(a - b) / b for a, b in zip(ours, peer, strict=True)]
    if options.json:
        figures = {"last_difference": gaps[-1], "ours": ours, "peer": peer}
        options.json.write_text(json.dumps(figures))
    print(f"{'step':>6}{'Shardwright':>14}{'PyTorch':>12}{'difference':>12}")
    for step in sorted({1, *range(steps, 0, -max(1, steps // 10))}):
        print(f"{step:6}{ours[step - 1]:14.5f}{peer[step - 1]:12.5f}{gaps[step - 1]:12.4%}")
    print(f"the largest difference is {max(gaps):.4%}")
    raise SystemExit(gaps[-1] > TOLERANCE)


if __name__ == "__main__":
    main()
