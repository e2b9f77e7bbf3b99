"""Many more random PyTorch modules than `make test` trains."""

from torch_random_modules import refusals_among

COUNT = 300


def test_none_trains_differently_and_few_are_refused():
    refusals = refusals_among(range(COUNT))
    print(f"{len(refusals)} of {COUNT} were refused", *refusals, sep="\n\n")
    assert len(refusals) < COUNT / 5
