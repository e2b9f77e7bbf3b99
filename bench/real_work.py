"""One side of a real workload: our graph and data, or `transformers` training in one mode.

    python bench/real_work.py padded --save padded.graph    # for `shardwright train --model`
    python bench/real_work.py padded --data .               # prints the flags that read it
    python bench/real_work.py padded --mode eager

A step is forward, backward, clipping at 1.0 and AdamW. `bench/run.py padded` compares the sides.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ours import LEARNING_RATE
from real_workloads import REAL_WORKLOADS, Batch, RealWorkload

# All but the first two use torch.compile, and "flex" also FlexAttention, which skips hidden blocks.
MODES = ["eager", "channels-last", "default", "reduce-overhead", "max-autotune", "flex"]
Step = Callable[[Batch], float]  # It gives the loss.


def module_of(workload: RealWorkload, attention: str | None = None) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**workload.config)
    kind = "ImageClassification" if workload.data == "images" else "CausalLM"
    module = getattr(transformers, f"AutoModelFor{kind}").from_config(
        config, attn_implementation=attention
    )
    if workload.lora_rank:
        import peft

        rank = workload.lora_rank
        adapters = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        module = peft.get_peft_model(module, adapters)
    return module.train()


def save_graph(workload: RealWorkload, file: Path) -> None:
    import shardwright as sw

    if workload.is_imported:
        imported = sw.from_torch(module_of(workload), workload.batch_at(0))
        imported.graph.save(file, imported.outputs[0])
        return
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(workload.config))
        model = sw.models.from_pretrained(
            config,
            batch=workload.batch,
            seq=workload.length,
            packed=workload.is_packed,
            lora=sw.LoRA(workload.lora_rank) if workload.lora_rank else None,
        )
    model.graph.save(file, model.loss)


def peer_step(workload: RealWorkload, device: str, mode: str) -> Step:
    import torch

    with torch.device(device):
        module = module_of(workload, "flex_attention" if mode == "flex" else None)
    forward = module
    if mode == "channels-last":
        module.to(memory_format=torch.channels_last)
    elif mode != "eager":
        forward = torch.compile(module, mode="default" if mode == "flex" else mode)
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, (0.9, 0.95), 1e-8, 0.1, fused=True)

    def step(batch: Batch) -> float:
        tensors = {name: torch.from_numpy(array).to(device) for name, array in batch.items()}
        if mode == "channels-last":
            pixels = tensors["pixel_values"]
            tensors["pixel_values"] = pixels.contiguous(memory_format=torch.channels_last)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = forward(**tensors).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=REAL_WORKLOADS)
    side = parser.add_mutually_exclusive_group(required=True)
    side.add_argument("--save", type=Path, metavar="FILE", help="write our graph")
    side.add_argument("--data", type=Path, metavar="FOLDER", help="write its samples")
    side.add_argument("--mode", choices=MODES, help="train with `transformers`")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="[the workload's]")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--metrics", type=Path, default=Path("/dev/stdout"), help="a line a step")
    options = parser.parse_args()
    workload = REAL_WORKLOADS[options.workload]
    if options.save:
        save_graph(workload, options.save)
    elif options.data:
        print(*workload.write_data(options.data))
    else:
        step = peer_step(workload, options.device or workload.device, options.mode)
        with options.metrics.open("a") as metrics:
            for number in range(options.steps):
                batch = workload.batch_at(number)
                began = time.perf_counter()
                loss = step(batch)
                figures = {"step_ms": 1e3 * (time.perf_counter() - began), "loss": loss}
                print(json.dumps(figures), file=metrics, flush=True)


if __name__ == "__main__":
    main()
