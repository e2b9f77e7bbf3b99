"""The work that users bring: padding, documents, windows, dropout, adapters and images.

Each workload is a `transformers` config and seeded samples, which both sides share.
Nothing here needs PyTorch.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Batch = dict[str, NDArray[Any]]
IGNORED = -100
CLASSES = 1000
BATCHES = 32  # In an epoch.


@dataclass(frozen=True)
class RealWorkload:
    config: dict[str, Any]
    batch: int
    length: int  # Tokens in a row, or pixels along an image's side.
    data: Literal["text", "padded", "documents", "conversations", "images"]
    device: str = "cpu"
    is_imported: bool = True  # By sw.from_torch; otherwise sw.models builds it from the config.
    piece: int = 0  # The mean length of a document or a conversation.
    lora_rank: int = 0

    @property
    def is_packed(self) -> bool:
        return self.piece > 0

    def batch_at(self, step: int) -> Batch:
        """The keyword arguments of the `transformers` model."""
        random = np.random.default_rng(step % BATCHES)
        if self.data == "images":
            shape = (self.batch, 3, self.length, self.length)
            pixels = random.random(shape, np.float32) - np.float32(0.5)
            return {"pixel_values": pixels, "labels": random.integers(CLASSES, size=self.batch)}
        tokens = random.integers(self.config["vocab_size"], size=(self.batch, self.length))
        if self.data == "text":
            return {"input_ids": tokens, "labels": tokens.copy()}
        if self.data == "padded":
            # A collator pads to the longest row.
            lengths = random.integers(self.length // 4, self.length + 1, size=self.batch)
            lengths[random.integers(self.batch)] = self.length
            mask = (np.arange(self.length) < lengths[:, None]).astype(np.int64)
            labels = np.where(mask, tokens, IGNORED)
            return {"input_ids": tokens, "attention_mask": mask, "labels": labels}
        positions, is_target = np.empty_like(tokens), np.empty(tokens.shape, bool)
        for row in range(self.batch):
            start = 0
            while start < self.length:
                size = int(random.integers(self.piece // 2, self.piece * 3 // 2 + 1))
                places = np.arange(min(size, self.length - start))
                positions[row, start : start + size] = places
                # The first half of a conversation is its prompt.
                first_target = size // 2 if self.data == "conversations" else 1
                is_target[row, start : start + size] = places >= first_target
                start += size
        labels = np.where(is_target, tokens, IGNORED)
        return {"input_ids": tokens, "position_ids": positions, "labels": labels}

    def feeds_at(self, step: int) -> Batch:
        """The same batch for our graph. A built-in model takes its targets already shifted."""
        batch = self.batch_at(step)
        if self.is_imported:
            return batch
        targets = np.roll(batch["labels"], -1, axis=1)
        targets[:, -1] = IGNORED
        feeds = {"tokens": batch["input_ids"], "targets": targets}
        if self.is_packed:
            feeds["positions"] = batch["position_ids"]
        return {name: array.astype(np.int32) for name, array in feeds.items()}

    def write_data(self, folder: Path) -> list[str]:
        """Writes an epoch's samples, and gives the flags with which `train` reads them."""
        epoch = [self.feeds_at(step) for step in range(BATCHES)]
        flags = ["--data"]
        for name in epoch[0]:
            np.save(folder / f"{name}.npy", np.concatenate([feeds[name] for feeds in epoch]))
            flags.append(f"{name}={folder / name}.npy")
        return flags


def decoder(
    family: str, layers: int, width: int, heads: int, kv_heads: int, ffn: int, **more: Any
) -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "tie_word_embeddings": True,
        "use_cache": False,
        **more,
    }


def mini(family: str, **more: Any) -> dict[str, Any]:
    """Of the size of llama-mini."""
    return decoder(family, 4, 256, 8, 2, 768, vocab_size=256, **more)


def classifier(family: str, **more: Any) -> RealWorkload:
    config = {"model_type": family, "num_labels": CLASSES, **more}
    return RealWorkload(config, 16, 224, "images")


GPT2 = {
    "model_type": "gpt2",
    "n_layer": 12,
    "n_embd": 768,
    "n_head": 12,
    "n_positions": 1024,
    "vocab_size": 50257,
    "use_cache": False,
    **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.1),
}
QWEN3_600M = decoder("qwen3", 28, 1024, 16, 8, 3072, vocab_size=151936, head_dim=128)
LLAMA3_8B = decoder(
    "llama", 32, 4096, 32, 8, 14336, vocab_size=128256, tie_word_embeddings=False, dtype="bfloat16"
)

REAL_WORKLOADS = {
    "padded": RealWorkload(mini("llama"), 4, 2048, "padded"),
    "packed": RealWorkload(mini("llama"), 1, 4096, "documents", is_imported=False, piece=300),
    "window": RealWorkload(mini("mistral", sliding_window=512), 1, 4096, "text"),
    "vit": classifier("vit", hidden_size=192, num_attention_heads=3, intermediate_size=768),
    "convnext": classifier("convnext", hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2]),
    "mobilenet": classifier("mobilenet_v2"),
    "gpt2-hf": RealWorkload(GPT2, 32, 1024, "text", "cuda", is_imported=False),
    "sft": RealWorkload(QWEN3_600M, 4, 8192, "conversations", "cuda", is_imported=False, piece=600),
    "lora": RealWorkload(
        LLAMA3_8B, 2, 4096, "documents", "cuda", is_imported=False, piece=600, lora_rank=16
    ),
}
