"""The search and its explanation, from Python."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from common import close, normal

import shardwright as sw
from shardwright import ops

DATA = Path(__file__).parent / "data"


def wide(name="up", batch=8):
    g = sw.Graph()
    x = g.input("x", (batch, 256))
    for layer in range(4):
        with g.scope(f"blocks.{layer}"):
            up = g.parameter(f"up{layer}", (256, 1024), sw.init.normal(0.05))
            down = g.parameter(f"down{layer}", (1024, 256), sw.init.normal(0.05))
            x = x + ops.MatMul().set_prim_instance_name(name)(x, up).tanh() @ down
    return (x * x).mean()


def nodes_of(plan):
    """Each node's stage and sharding, and the whole plan's size and collectives."""
    rows = [line.split("]")[0] for line in str(plan).splitlines() if "[" in line]
    return [" ".join(row.split()) for row in rows], plan.peak_bytes, plan.collectives()


def test_it_trains_within_a_limit_that_data_parallelism_exceeds():
    feeds = {"x": normal(8, 256)}
    options = {"optimizer": sw.optim.AdamW(), "precision": "fp64"}
    limit = sw.plan(wide(), devices=4, **options).peak_bytes // 3
    plan = sw.plan(wide(), devices=4, mode="auto", memory=limit, **options)
    assert plan.peak_bytes <= limit
    with sw.launch(plan, "cpu") as job, sw.launch(sw.plan(wide(), **options), "cpu") as alone:
        for _ in range(3):
            close(job.step(feeds).loss, alone.step(feeds).loss, 1e-9)
        close(job.evaluate(feeds), alone.evaluate(feeds), 1e-9)


@pytest.mark.parametrize("model", ["gpt2-mini", "moe-mini"])
def test_its_printed_marks_give_the_same_plan(model):
    options = {"optimizer": sw.optim.AdamW(), "cluster": "cpu:2x4"}
    build = lambda: sw.models.preset(model, batch=2, seq=64)  # noqa: E731
    plan = sw.plan(build().loss, devices=8, mode="auto", memory=40 << 20, **options)
    again = build()
    names = {"sw": sw, "g": again.graph}
    exec(plan.marks(), names)
    assert "p.shard" in plan.marks() or "p.set_stage" in plan.marks()
    assert nodes_of(sw.plan(again.loss, **options, **names["choices"])) == nodes_of(plan)


def test_recomputation_that_it_chooses_keeps_the_dropout_masks():
    g = sw.Graph()
    x = g.input("x", (512, 16))
    for layer in range(8):
        up = g.parameter(f"up{layer}", (16, 128), sw.init.normal(0.2))
        down = g.parameter(f"down{layer}", (128, 16), sw.init.normal(0.2))
        x = x + sw.ops.dropout((x @ up).tanh(), 0.3) @ down
    loss, feeds = (x * x).mean(), {"x": normal(512, 16)}
    options = {"optimizer": sw.optim.SGD(), "precision": "fp64", "num_micro_batches": 1}
    plain = sw.plan(loss, **options)
    lean = sw.plan(loss, mode="auto", memory=plain.peak_bytes // 2, **options)
    assert "recompute=none" not in lean.parallel
    with sw.launch(lean, "cpu") as job, sw.launch(plain, "cpu") as alone:
        found = job.gradients(feeds)
        for name, expected in alone.gradients(feeds).items():
            close(found[name], expected, 1e-9)


def test_a_saved_plan_needs_no_search_and_suits_only_its_graph(tmp_path):
    plan = sw.plan(wide(), sw.optim.AdamW(), devices=4, mode="auto")
    plan.save(tmp_path / "a.plan")
    loaded = sw.load_plan(tmp_path / "a.plan", wide(), sw.optim.AdamW())
    assert (nodes_of(loaded), loaded.parallel) == (nodes_of(plan), plan.parallel)
    with pytest.raises(ValueError, match="another graph"):
        sw.load_plan(tmp_path / "a.plan", wide(batch=16))
    whole = (tmp_path / "a.plan").read_bytes()
    for damaged in (whole[:-1], whole[:40] + bytes([whole[40] ^ 1]) + whole[41:], b"", whole[:21]):
        (tmp_path / "b.plan").write_bytes(damaged)
        with pytest.raises(ValueError, match=r"b\.plan.* (damaged|not a saved plan)"):
            sw.load_plan(tmp_path / "b.plan", wide())


def test_a_saved_plan_of_version_one_opens():
    loss = wide()
    plan = sw.load_plan(DATA / "choices-v1.plan", loss, sw.optim.SGD())
    assert (plan.devices, plan.stages) == (4, 4)
    assert plan.boxes("up1", rank=3) == [
        (slice(0, 256), slice(c, c + 128)) for c in (128, 384, 640, 896)
    ]
    plan.verify({"x": normal(8, 256)})


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def test_a_users_names_stay_text_in_the_page_and_the_marks():
    name = '<script>"); raise SystemExit #\n[*]\\'
    loss = wide(name)
    for primitive in loss.graph.primitives("*script*"):
        primitive.shard(((1, 1), (1, 2)))
    plan = sw.plan(loss, sw.optim.SGD(), devices=2, num_micro_batches=2)
    page = Page(plan.to_html())
    assert name in page.text
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert {("id", "timeline"), ("id", "memory"), ("id", "graph")} <= set(page.attributes)
    again = wide(name)
    exec(plan.marks(), {"sw": sw, "g": again.graph})
    assert nodes_of(sw.plan(again, sw.optim.SGD(), devices=2, num_micro_batches=2)) == nodes_of(
        plan
    )


def test_a_given_choice_is_fixed_even_at_its_default():
    options = {"optimizer": sw.optim.AdamW(), "devices": 4, "mode": "auto", "cluster": "h100:1x4"}
    assert "zero=" in sw.plan(wide(batch=65536), **options, zero=3).parallel
    plan = sw.plan(wide(batch=65536), **options, zero=0, num_micro_batches=1)
    assert "zero=" not in plan.parallel
    assert plan.device == "cuda"
    assert 0 < plan.step_seconds < 1
    assert "Runner-up" in plan.explain()


def test_interleaving_folds_more_stages_than_there_are_devices():
    loss = wide()
    for stage, primitive in enumerate(loss.graph.primitives("*.up")):
        primitive.set_stage(stage)
    feeds = {"x": normal(8, 256)}
    options = {"pipeline_schedule": "interleaved", "num_micro_batches": 4, "precision": "fp64"}
    plan = sw.plan(loss, sw.optim.SGD(), devices=2, **options)
    assert [bool(plan.boxes(f"up{layer}", 0)) for layer in range(4)] == [True, False] * 2
    with sw.launch(plan, "cpu") as job:
        close(job.evaluate(feeds)[0], job.step(feeds).loss)
    with pytest.raises(sw.PlanError, match="multiple of 3"):
        sw.plan(loss, sw.optim.SGD(), devices=2, virtual_stages=3)


def test_a_cut_within_blocks_survives_saving(tmp_path):
    g, layout = sw.Graph(), sw.Layout((2,), ("tp",))
    w = g.parameter("w", np.arange(24.0).reshape(2, 12)).shard(layout(None, "tp").in_blocks(-1, 3))
    g.save(tmp_path / "g.sw", [w.sum()])
    plan = sw.plan(sw.load(tmp_path / "g.sw").outputs(), devices=2)
    assert [box[1] for box in plan.boxes("w", 1)] == [slice(2, 4), slice(6, 8), slice(10, 12)]
    with pytest.raises(sw.PlanError, match="5 equal blocks"):
        sw.plan(w.shard(layout(None, "tp").in_blocks(1, 5)).sum(), devices=2)
