"""Refuses a graph that does not train as its module does.

Both run two steps. The first is on the example. The second is on a perturbed one, with the weights
moved as an optimizer would move them, and it starts on both sides from PyTorch's state.

Rounding must not refuse a correct graph, and in a deep or badly conditioned module it grows
without bound. So a difference gets two more hearings. It is excused if PyTorch differs from itself
about as much when the weights and inputs change in their last bits, as at a tie. And it must come
back on slightly different values, which a ReLU that happened to round across zero will not.
"""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from shardwright import _core
from shardwright._torch import blame, eager, hidden, sample, sandbox
from shardwright._torch.differences import Difference, differences, distances
from shardwright._torch.eager import Results
from shardwright._torch.example import Example
from shardwright._torch.export import Exported, outputs_of
from shardwright._torch.ours import Ours, float_types
from shardwright._torch.table import require
from shardwright._torch.walk import Walk

REFUSAL = "the graph would not train as the module does: "
STEPS = ("first", "second")
# These are shares of each weight.
UPDATE, NUDGE = 2e-2, 1e-3
# How many times the effect of a change in the last bits is excused.
MARGIN = 8
# An output that moves this many times as far as the inputs has jumped.
JUMP = 200


@dataclasses.dataclass(frozen=True)
class Step:
    example: Example
    state: dict[str, Any]  # Before the step.
    results: Results


def check(module: Any, exported: Exported, made: Walk) -> None:
    hidden.refuse_shared_storage(module, made.written)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if small := sample.small_enough(module, exported):
            # A host that only plans, or only has GPU jobs, may have no compiler for CPU kernels.
            with contextlib.suppress(_core.Error):
                _Comparison(module, small).run()
                return
        _check_reach(module, exported, made)


def _check_reach(module: Any, exported: Exported, made: Walk) -> None:
    floats = {name: y for name, y in made.outputs.items() if "float" in str(y.dtype)}
    weights = {name: torch.ones(()).expand(y.shape) for name, y in floats.items()}
    with _running():
        theirs, findings = eager.reach(module, exported.example, weights)
    require(not findings, REFUSAL + "".join(findings[:1]))
    try:
        ours = set(_core.parameters_reached([y._handle for y in floats.values()]) if floats else ())
    except _core.PlanError:
        # Planning says the same if the user's loss needs that gradient.
        return
    for name, _ in reversed(list(module.named_parameters())):
        if (name in ours) != (name in theirs):
            where = blame.place_of(module, exported, Difference("gradients", name, 0, 0))
            side = "the graph" if name in ours else "PyTorch"
            raise ValueError(f'{REFUSAL}in {where}, only in {side} does "{name}" get a gradient')


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"PyTorch cannot run two steps of the module on the example: {error}"
        ) from error


class _Comparison:
    def __init__(self, module: Any, exported: Exported) -> None:
        self._module, self._exported = module, exported
        self._findings: list[str] = []
        self._update = UPDATE
        types = float_types(exported) or {torch.float32}
        epsilon = max(torch.finfo(dtype).eps for dtype in types)
        # For float32 the tolerance is 1e-4, and the noise 1e-5, as much as a long sum may lose.
        self._tolerance = max(epsilon**0.5 / 3, 1e-7)
        self._noise = max(2 * epsilon, self._tolerance / 10)
        # Among this many elements some round across a kink, and each has a wholly other gradient.
        has_flips = sample.elements_of(exported) * epsilon > 0.01
        self._of_gradients = self._tolerance**0.5 if has_flips else self._tolerance
        generator = torch.Generator().manual_seed(0)
        self._weights = {
            name: torch.randn(node.meta["val"].shape, generator=generator, dtype=torch.float32)
            for name, node in outputs_of(exported.program).items()
            if node.meta["val"].is_floating_point()
        }
        self._examples = [exported.example, sample.perturbed(exported.example, generator)]

    def run(self) -> None:
        with _running():
            steps = self._first_steps()
        require(not self._findings, REFUSAL + "".join(self._findings[:1]))
        try:
            ours = Ours(self._module, self._exported, self._weights)
        except _core.PlanError:
            # An op has no gradient, which planning reports if the user's loss needs it.
            self._weights = {}
            steps, ours = self._steps(), Ours(self._module, self._exported, {})
        is_suspect = self._unexcused(ours, steps, 0) is not None
        if is_suspect and (found := self._unexcused(ours, self._steps(NUDGE), NUDGE)):
            raise ValueError(REFUSAL + self._explained(*found))
        self._compare_evaluation(ours)

    def _first_steps(self) -> list[Step]:
        """Makes do without what PyTorch itself cannot run."""
        with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
            return self._steps(watches=True)
        self._examples[1] = self._examples[0]
        with contextlib.suppress(RuntimeError):
            return self._steps(watches=True)
        # A weight may be valid only within a range, as a probability is.
        self._update = 0.0
        with contextlib.suppress(RuntimeError):
            return self._steps(watches=True)
        # A module that is meant for inference may overwrite what a backward pass needs.
        self._weights = {}
        return self._steps(watches=True)

    def _steps(
        self, nudge: float = 0, noise: float = 0, watches: bool = False, recorders: Any = ()
    ) -> list[Step]:
        """PyTorch's steps. `nudge` changes all values but zeros, and then `noise` changes all."""
        module, steps = self._module, []
        updates, nudges, noises = (torch.Generator().manual_seed(seed) for seed in (1, 2, 3))

        def varied(x: Any) -> Any:
            x = sample.jittered(x, nudge, nudges, False) if nudge else x
            return sample.jittered(x, noise, noises, True) if noise else x

        with sandbox.on_copies(module):
            watch = hidden.Watch(module) if watches else None
            for number, given in enumerate(self._examples):
                for x in filter(lambda x: x.requires_grad, module.parameters()):
                    share = self._update if number else 0
                    moved = sample.jittered(x.data, share, updates, True) if share else x.data
                    x.detach().copy_(varied(moved))
                inputs = {k: varied(x) for k, x in given.tensors.items() if sample.may_vary(x)}
                example = given.with_tensors(inputs)
                state = {k: x.detach().clone() for k, x in sandbox.state_of(module).items()}
                with (
                    watch.step() if watch else contextlib.nullcontext(),
                    recorders[number] if recorders else contextlib.nullcontext(),
                ):
                    steps.append(Step(example, state, eager.step(module, example, self._weights)))
        self._findings += watch.findings if watch else []
        return steps

    def _unexcused(
        self, ours: Ours, steps: list[Step], nudge: float
    ) -> tuple[int, Difference] | None:
        noisy: list[Step] = []
        for number, step in enumerate(steps):
            found = differences(
                ours.step(step.example, step.state),
                step.results,
                self._tolerance,
                self._of_gradients,
            )
            if not found:
                continue
            noisy = noisy or self._steps(nudge, self._noise)
            if number == 0 and self._has_ties(noisy[0].results, step.results):
                continue
            if left := _beyond(found, noisy[number].results, step.results):
                return number, left[0]
        return None

    def _has_ties(self, noisy: Results, theirs: Results) -> bool:
        """Whether an output jumps, as on an example of zeros. Then each side may choose its own."""
        found = differences(noisy, theirs, JUMP * self._noise, math.inf)
        return any(one.kind == "outputs" for one in found)

    def _explained(self, number: int, difference: Difference) -> str:
        recorders = [blame.Recorder(self._module) for _ in STEPS]
        step = self._steps(NUDGE, recorders=recorders)[number]
        where = None
        # A graph that gives every result may be too much to run, and the refusal still stands.
        with contextlib.suppress(_core.Error):
            ours = Ours(self._module, self._exported, self._weights, observes=True)
            results, visits = ours.step(step.example, step.state), recorders[number].visits
            where = blame.first_to_differ(visits, ours.nodes, results, self._tolerance)
        if where is None or difference.kind == "state":
            where = f"see {blame.place_of(self._module, self._exported, difference)}"
        return f"in the {STEPS[number]} step, {difference}; {where}"

    def _compare_evaluation(self, ours: Ours) -> None:
        example = self._examples[0]
        if (results := ours.evaluate(example)) is None:
            return
        with _running():
            theirs = eager.evaluate(self._module, example)
        if found := differences(results, theirs, self._tolerance, self._of_gradients):
            generator, noise = torch.Generator().manual_seed(0), self._noise
            with sandbox.on_copies(self._module):
                for x in self._module.parameters():
                    x.data = sample.jittered(x.data, noise, generator, True)
                found = _beyond(found, eager.evaluate(self._module, example), theirs)
        for difference in found:
            where = blame.place_of(self._module, self._exported, difference)
            raise ValueError(f"after eval(), {difference}; see {where}")


def _beyond(found: list[Difference], noisy: Results, theirs: Results) -> list[Difference]:
    """Returns the differences that rounding does not account for."""
    noise = {(one.kind, one.name): one.error for one in distances(noisy, theirs)}
    return [one for one in found if one.error > MARGIN * noise.get((one.kind, one.name), 0)]
