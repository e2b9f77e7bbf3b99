"""What the check runs on: an example that is small enough, and perturbed inputs and weights."""

import math
from typing import Any

import torch

from shardwright._torch.example import Example
from shardwright._torch.export import Exported, export
from shardwright._torch.sandbox import state_of

# Together these keep the check to some seconds on two cores.
MOST_STATE_BYTES = 2**27
MOST_ELEMENTS = 2**26
# A matmul's multiplications run so much faster than other work that this many count as an element.
MULTIPLICATIONS_PER_ELEMENT = 128
# A norm over the batch needs two.
FEWEST_SAMPLES = 2
# A number beyond this is there to mask something.
HUGE = 1e4


def elements_of(exported: Exported) -> float:
    """The work of a forward pass, in elements computed."""
    total = 0.0
    for node in exported.program.graph.nodes:
        if hasattr(node.target, "is_view") and not node.target.is_view:
            result = _size(node)
            total += result
            if any(word in str(node.target) for word in ("linear", "mm", "matmul", "conv")):
                # For matrices, the root is exactly the number of multiplications.
                factors = sorted(map(_size, node.all_input_nodes))[-2:]
                total += math.sqrt(result * math.prod(factors)) / MULTIPLICATIONS_PER_ELEMENT
    return total


def _size(node: Any) -> int:
    value = node.meta.get("val")
    first = value[0] if isinstance(value, list | tuple) and value else value
    return int(first.numel()) if isinstance(first, torch.Tensor) else 0


def small_enough(module: Any, exported: Exported) -> Exported | None:
    """The module on as many of the example's samples as the check can afford, if there are any."""
    if sum(x.nbytes for x in set(state_of(module).values())) > MOST_STATE_BYTES:
        return None
    excess = elements_of(exported) / MOST_ELEMENTS
    if excess <= 1:
        return exported
    example = exported.example
    batched = {name: dim for name, dim in example.batch_dims.items() if dim is not None}
    sizes = {example.tensors[name].shape[dim] for name, dim in batched.items()}
    if len(sizes) != 1 or sizes.pop() / excess < FEWEST_SAMPLES:
        return None
    few = {
        name: example.tensors[name].narrow(dim, 0, FEWEST_SAMPLES).contiguous()
        for name, dim in batched.items()
    }
    try:
        return export(module, example.with_tensors(few), with_evaluation=False)
    except (ValueError, IndexError):
        # The module takes only the batch that it was given.
        return None


def may_vary(x: Any) -> bool:
    """Whether an input holds measurements, or one number that stands for them, and not a mask."""
    if not x.numel() or not x.is_floating_point() or not (x.abs() < HUGE).all():
        return False
    return bool(x.min() == x.max() or (x != x.round()).any())


def perturbed(example: Example, generator: Any) -> Example:
    """Other inputs. Ids and masks only change places within the batch, so they remain valid."""
    tensors = {}
    for name, x in example.tensors.items():
        dim = example.batch_dims[name]
        if may_vary(x):
            width = float(x.max() - x.min()) or 1.0
            tensors[name] = x.lerp(x.min() + width * _uniform(x, generator), 0.25)
        # Integers that only rise may be offsets.
        elif dim is not None and not (x.ndim == 1 and (x[1:] >= x[:-1]).all()):
            tensors[name] = x.roll(1, dim)
    return example.with_tensors(tensors)


def jittered(x: Any, amount: float, generator: Any, moves_zeros: bool) -> Any:
    """Each element changes by up to that share of itself, and each zero by up to that much."""
    if not x.is_floating_point():
        return x
    noise = _uniform(x, generator).mul_(2 * amount).sub_(amount)
    moved = x.addcmul(x, noise)
    return torch.where(x == 0, noise.abs(), moved) if moves_zeros and not x.all() else moved


def _uniform(x: Any, generator: Any) -> Any:
    return torch.rand(x.shape, generator=generator).to(x)
