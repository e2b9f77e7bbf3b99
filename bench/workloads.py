"""The sizes of the presets that are measured."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    preset: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    seq: int
    batch: int

    @property
    def is_gpt2(self) -> bool:
        return self.preset.startswith("gpt2")

    def flops_per_token(self) -> float:
        """Matrix FLOPs, forward and backward, with causal attention counted as half."""
        kv_width = self.width // self.heads * self.kv_heads
        mlp_matrices = 2 if self.is_gpt2 else 3
        block = self.width * (2 * self.width + 2 * kv_width + mlp_matrices * self.ffn)
        attention = self.seq * self.width
        return 6.0 * (self.layers * (block + attention) + self.vocab * self.width)


WORKLOADS = {
    "gpt2-mini": Workload("gpt2-mini", 4, 256, 4, 4, 1024, 256, 256, 8),
    "llama-mini": Workload("llama-mini", 4, 256, 8, 2, 768, 256, 256, 8),
    "gpt2-124m": Workload("gpt2-124m", 12, 768, 12, 12, 3072, 50304, 1024, 32),
    "gpt2-124m-b4": Workload("gpt2-124m", 12, 768, 12, 12, 3072, 50304, 1024, 4),
    "llama-1b": Workload("llama-1b", 16, 2048, 32, 8, 8192, 128256, 2048, 8),
}
