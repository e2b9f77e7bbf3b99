"""Graphs that work along the batch are batch-parallel wherever their samples stay apart."""

import batch_cases as cases
import numpy as np
import pytest
from batch_cases import FEEDS, INDEPENDENT, INTERACTING, B, Built, T, as_module, in_pytorch
from common import close

import shardwright as sw
from shardwright import _core
from shardwright._arrays import to_numpy
from shardwright._plan import named_arrays

pytestmark = pytest.mark.filterwarnings("ignore")


def planned(loss, **options):
    return sw.plan(loss, sw.optim.SGD(0.1), precision="fp64", device="cpu", **options)


def check_against_pytorch(loss, case, feeds=FEEDS, **options):
    """The ranks are threads on the reference kernels, so nothing is compiled."""
    plan = planned(loss, **options)
    job = _core.LocalJob(plan._handle, False)
    job.run(named_arrays({x.name: feeds[x.name] for x in loss.graph.inputs()}, "feed"))
    value, gradient = in_pytorch(case, feeds)
    close(to_numpy(job.outputs()["$loss"]), value)
    close(to_numpy(job.gradients()["w"]), gradient)
    return plan


def check_batch_parallel(loss, case, feeds=FEEDS):
    for devices in (2, 3):
        plan = check_against_pytorch(loss, case, feeds, devices=devices, num_micro_batches=2)
        assert not plan.warnings
        assert not plan.collectives("forward") + plan.collectives("backward")


def imported(case, importer, folder):
    import torch

    module, example = as_module(case)
    if importer == "from_torch":
        model = sw.from_torch(module, example, batch_dims=dict.fromkeys(FEEDS, 0))
    else:
        path = folder / "model.onnx"
        options = {"dynamo": importer == "dynamo", "optimize": False, "verbose": False}
        torch.onnx.export(module, example, path, input_names=list(FEEDS), **options)
        used = {x.name: 0 for x in sw.onnx.load(path).inputs}
        model = sw.onnx.load(path, batch_dims=used, trainable=["w"])
    return cases.loss_of(model.outputs[0])


@pytest.mark.parametrize("case", INDEPENDENT + INTERACTING)
def test_graphs_of_our_ops(case):
    loss = Built(case).loss
    if case in INDEPENDENT:
        check_batch_parallel(loss, case)
    else:
        check_against_pytorch(loss, case, num_micro_batches=2)
    check_against_pytorch(loss, case, devices=3)


@pytest.mark.parametrize(
    ("importer", "case"),
    [
        *(("from_torch", case) for case in (cases.dpo, cases.several_tokens, cases.written_token)),
        *(("torchscript", case) for case in (cases.dpo, cases.last_token, cases.one_element)),
        *(("torchscript", case) for case in (cases.clipped_offsets, cases.written_token)),
        *(("dynamo", case) for case in (cases.dpo, cases.token_of_pairs)),
    ],
)
def test_imported_graphs(importer, case, tmp_path):
    """Some of the indices are negative, which the TorchScript exporter's own nodes get wrong."""
    check_batch_parallel(imported(case, importer, tmp_path), case)


@pytest.mark.parametrize(("devices", "micro_batches"), [(8, 1), (4, 2), (2, 4)])
def test_ranks_share_groups_of_rows_if_there_are_too_few(devices, micro_batches):
    case = cases.in_two_halves
    options = {"devices": devices, "num_micro_batches": micro_batches}
    plan = check_against_pytorch(Built(case).loss, case, **options)
    assert not plan.warnings
    assert {one.kind for one in plan.collectives()} == {"all_reduce"}


def test_an_offset_into_another_sample_is_right_or_refused():
    loss, feeds = Built(cases.row_offsets).loss, FEEDS | {"i": np.arange(B)[::-1] % (T + 2)}
    check_against_pytorch(loss, cases.row_offsets, feeds, devices=2)
    with pytest.raises(ValueError, match=r"only its own rows: element 1 .* is 6, .* from 0 to 4"):
        check_against_pytorch(loss, cases.row_offsets, feeds, num_micro_batches=2)


def check_search_and_stages(case):
    built = Built(case)
    options = {"devices": 2, "num_micro_batches": 4}
    check_against_pytorch(built.loss, case, mode="auto", **options)
    built.layers[0].primitive.set_stage(0)
    built.result.primitive.set_stage(1)
    assert check_against_pytorch(built.loss, case, **options).stages == 2


@pytest.mark.parametrize("case", [cases.token_of_pairs, cases.paired_rows])
def test_the_search_shards_and_pipelines_them(case):
    check_search_and_stages(case)


def test_workers_read_paired_rows_from_a_file(tmp_path):
    np.save(tmp_path / "pairs.npy", FEEDS["pairs"])
    built = Built(cases.paired_rows)
    plan = planned(built.loss, devices=2, num_micro_batches=2)
    rows = {row for box in plan.boxes("pairs", 1) for row in range(2 * B)[box[0]]}
    assert len(rows) == B and rows == {(row + B) % (2 * B) for row in rows}
    with sw.launch(plan, "cpu") as job:
        job.fit(sw.data.arrays({"pairs": tmp_path / "pairs.npy"}, shuffle=False), steps=1)
        close(job.parameter("w"), cases.WEIGHT - 0.1 * in_pytorch(cases.paired_rows)[1])
