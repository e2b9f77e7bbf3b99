"""gpt2-mini and llama-mini in PyTorch, trained as models_test.cc trains the presets."""

import torch
from pattern import pattern
from torch import Tensor
from torch.nn import functional

LAYERS, WIDTH, VOCAB = 4, 256, 256
BATCH, SEQ, STEPS = 3, 12, 3
CLIP_NORM = 1.0
SAMPLES = 8


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = (torch.cat([table, table], -1)[:, None] for table in (cos, sin))
    return x * cos + torch.cat([-second, first], -1) * sin


def attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    y = functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, scale=scale, enable_gqa=True
    )
    return y.transpose(1, 2)


def cross_entropy(logits: Tensor, targets: Tensor, ignore_index: int = -100) -> Tensor:
    return functional.cross_entropy(
        logits.flatten(0, -2), targets.flatten().long(), ignore_index=ignore_index
    )


class Model:
    """Makes each weight, from its name, when it is first used."""

    def __init__(self) -> None:
        self.weights: dict[str, Tensor] = {}

    def weight(self, name: str, *shape: int) -> Tensor:
        if name not in self.weights:
            is_gain = len(shape) == 1 and name.endswith("weight")
            self.weights[name] = (pattern(name, *shape) / 8 + is_gain).requires_grad_()
        return self.weights[name]

    def project(self, name: str, x: Tensor, size: int) -> Tensor:
        return x @ self.weight(f"{name}.weight", x.shape[-1], size)

    def logits(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError


class Gpt2(Model):
    def linear(self, name: str, x: Tensor, size: int) -> Tensor:
        return self.project(name, x, size) + self.weight(f"{name}.bias", size)

    def norm(self, name: str, x: Tensor) -> Tensor:
        gain, bias = self.weight(f"{name}.weight", WIDTH), self.weight(f"{name}.bias", WIDTH)
        return functional.layer_norm(x, [WIDTH], gain, bias, 1e-5)

    def logits(self, tokens: Tensor) -> Tensor:
        table = self.weight("embed.weight", VOCAB, WIDTH)
        x = table[tokens] + self.weight("positions.weight", SEQ, WIDTH)
        for block in (f"blocks.{layer}" for layer in range(LAYERS)):
            qkv = self.linear(f"{block}.attn.qkv", self.norm(f"{block}.norm1", x), 3 * WIDTH)
            q, k, v = (part.unflatten(-1, (4, 64)) for part in qkv.chunk(3, -1))
            x = x + self.linear(f"{block}.attn.out", attention(q, k, v, True).flatten(2), WIDTH)
            up = self.linear(f"{block}.mlp.up", self.norm(f"{block}.norm2", x), 1024)
            x = x + self.linear(f"{block}.mlp.down", functional.gelu(up, approximate="tanh"), WIDTH)
        return self.norm("norm", x) @ table.T


class Llama(Model):
    def norm(self, name: str, x: Tensor) -> Tensor:
        return functional.rms_norm(x, [WIDTH], self.weight(f"{name}.weight", WIDTH), 1e-5)

    def attend(self, name: str, x: Tensor) -> Tensor:
        rates = 1 / 500_000 ** (torch.arange(0, 32, 2, dtype=torch.float64) / 32)
        angles = torch.outer(torch.arange(SEQ, dtype=torch.float64), rates)
        q, k, v = (
            self.project(f"{name}.{part}", x, 32 * heads).unflatten(-1, (heads, 32))
            for part, heads in (("q", 8), ("k", 2), ("v", 2))
        )
        q, k = (rotary(part, angles.cos(), angles.sin()) for part in (q, k))
        return self.project(f"{name}.out", attention(q, k, v, True).flatten(2), WIDTH)

    def logits(self, tokens: Tensor) -> Tensor:
        table = self.weight("embed.weight", VOCAB, WIDTH)
        x = table[tokens]
        for block in (f"blocks.{layer}" for layer in range(LAYERS)):
            x = x + self.attend(f"{block}.attn", self.norm(f"{block}.norm1", x))
            normed = self.norm(f"{block}.norm2", x)
            gate, up = (self.project(f"{block}.mlp.{part}", normed, 768) for part in ("gate", "up"))
            x = x + self.project(f"{block}.mlp.down", functional.silu(gate) * up, WIDTH)
        return self.norm("norm", x) @ table.T


def token_ids(name: str) -> Tensor:
    return ((pattern(name, BATCH, SEQ) + 1) * VOCAB / 2).long()


def digest(tensor: Tensor) -> Tensor:
    """The mean, the root mean square, a projection that every element moves, and some elements."""
    x = tensor.detach().flatten()
    projection = (x * pattern("digest", len(x))).sum() / len(x) ** 0.5
    samples = x[[i * (len(x) - 1) // (SAMPLES - 1) for i in range(SAMPLES)]]
    return torch.cat([torch.stack([x.mean(), x.square().mean().sqrt(), projection]), samples])


def train(model: Model) -> dict[str, Tensor]:
    """For each weight, the digests of its gradient in each step and then of its last value."""
    model.logits(token_ids("tokens1"))
    optimizer = torch.optim.AdamW(model.weights.values(), 1e-3, (0.9, 0.95), 1e-6, 0.1)
    rows: dict[str, list[Tensor]] = {name: [] for name in ["$loss", "$grad_norm", *model.weights]}
    for step in range(1, STEPS + 1):
        targets = token_ids(f"targets{step}")
        targets[targets < 32] = -100
        loss = cross_entropy(model.logits(token_ids(f"tokens{step}")), targets)
        optimizer.zero_grad()
        loss.backward()
        for name, weight in model.weights.items():
            assert weight.grad is not None
            rows[name].append(digest(weight.grad))
        norm = torch.nn.utils.clip_grad_norm_(model.weights.values(), CLIP_NORM)
        assert norm > CLIP_NORM, "clipping must trigger"
        optimizer.step()
        rows["$loss"].append(loss)
        rows["$grad_norm"].append(norm)
    for name, weight in model.weights.items():
        rows[name].append(digest(weight))
    return {name: torch.stack(values) for name, values in rows.items()}


def model_results() -> dict[str, Tensor]:
    models = {"gpt2-mini": Gpt2(), "llama-mini": Llama()}
    return {f"{name}/{key}": x for name, model in models.items() for key, x in train(model).items()}
