"""Many more random PyTorch modules than `make test` trains."""

import pytest
from torch_modules import trains_as_in_pytorch
from torch_random_modules import TOLERANCE, module_of, trainable_source

COUNT = 200


@pytest.mark.filterwarnings("ignore:no gradient reaches")
def test_none_trains_differently_and_few_are_refused():
    refusals = []
    for seed in range(COUNT):
        source = trainable_source(seed)
        try:
            trains_as_in_pytorch(module_of(source), tolerance=TOLERANCE)
        except ValueError as refusal:
            refusals.append(f"seed {seed}: {refusal}\n{source}")
        except AssertionError as difference:
            raise AssertionError(f"seed {seed} trains differently:\n{source}") from difference
    print(f"{len(refusals)} of {COUNT} were refused", *refusals, sep="\n\n")
    assert len(refusals) < COUNT / 5
