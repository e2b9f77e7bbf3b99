"""`plan`, `calibrate` and `train` with clusters, limits and saved plans."""

import csv
import json
import math
import re
import statistics
import tomllib
from pathlib import Path

import planning
import pytest
from planning import plan
from runs import PROGRAM, SMALL_GPT, TEXT, Command

import shardwright as sw

MINI = ["--model", "gpt2-mini"]


def finish(*words, status=0):
    with Command(PROGRAM, *words) as command:
        return command.finish(status)


@pytest.mark.long
def test_published_runs_are_predicted(tmp_path):
    """Those that are quick to plan; `make bench-planning` has them all."""
    errors = []
    for name in ("published_runs.csv", "published_runs_further.csv"):
        with (planning.HERE / name).open() as file:
            for run in csv.DictReader(file):
                if int(run["layers"]) <= 48:
                    predicted = planning.predict_run(tmp_path, run)["step_seconds"]
                    errors.append(abs(predicted / float(run["step_seconds"]) - 1))
    assert len(errors) >= 10
    assert statistics.mean(errors) <= 0.1
    assert max(errors) <= 0.25


def test_the_answer_adds_up():
    answer = plan("--model", "llama3-8b", "--cluster", "h100:8x8")
    assert (answer["fits"], answer["devices"], answer["device"]) == (True, 64, "cuda")
    assert sum(answer["seconds"].values()) == pytest.approx(answer["step_seconds"])
    assert 0.8 * answer["peak_bytes"] < sum(answer["memory"].values()) <= answer["peak_bytes"]
    # Six FLOPs for each weight outside the embedding and each token, at the data sheet's rate.
    assert answer["step_seconds"] > 6 * 7.5e9 * 128 * 8192 / (64 * 989e12)
    for rival in answer["runners_up"]:
        assert rival["step_seconds"] >= answer["step_seconds"] or "memory" in rival["why"]


def test_the_layout_of_a_plan_searched_op_by_op_counts_its_batch_shards():
    """The search may leave the tokens whole, and shard the embedding by its columns."""
    layout = plan("--model", "llama3-8b", "--cluster", "h100:8x8")["layout"]
    degrees = dict(re.findall(r"(\w+)=(\d+)", layout))
    assert int(degrees["tp"]) <= 8, "the model has 8 key heads, and a host has 8 GPUs"
    assert math.prod(int(degrees.get(key, 1)) for key in ("dp", "tp", "cp", "pp")) == 64


def test_a_list_with_no_degree_adds_to_the_layout_that_a_graph_was_saved_with(tmp_path):
    loss = sw.models.preset("gpt2-mini", batch=8, seq=8, parallel="dp=2,tp=2").loss
    loss.graph.save(tmp_path / "model.sw", loss)
    answer = plan("--model", tmp_path / "model.sw", "--parallel", "num_micro_batches=2")
    assert answer["layout"].startswith("dp=2,tp=2,pp=1,num_micro_batches=2")


def test_a_graph_file_may_have_more_stages_than_attention_layers(tmp_path):
    x = sw.Graph().input("x", (8, 4, 16))
    loss = sw.nn.Linear(16, 16)(sw.nn.Attention(16, 2)(x).tanh()).square().mean()
    loss.graph.save(tmp_path / "model.sw", loss)
    answer = plan("--model", tmp_path / "model.sw", "--parallel", "pp=2", "--device", "cpu")
    assert [rank["stage"] for rank in answer["ranks"]] == [0, 1]


def test_the_passes_are_dumped_in_order(tmp_path):
    plan(*MINI, "--parallel", "tp=2", "--dump-passes", tmp_path / "passes")
    prints = {file.stem[3:]: file.read_text() for file in sorted((tmp_path / "passes").iterdir())}
    names = list(prints)
    assert (names[0], names[-1]) == ("simplify", "build_programs")
    first_with_collectives = next(name for name in names if "all_reduce" in prints[name])
    assert first_with_collectives == "partition"


def test_a_miss_is_an_answer_with_the_devices_that_would_do():
    job = ["--model", "llama-1b", "--cluster", "a100:1x8", "--memory", "8GB"]
    miss = plan(*job, "--devices", 2)
    assert not miss["fits"]
    assert "The nearest is" in miss["fit_reason"]
    # 16 bytes for each of 1.24e9 weights, in the 5 GB or so beside the reserve.
    assert 4 <= miss["fewest_devices"] <= 8
    assert plan(*job, "--devices", miss["fewest_devices"])["fits"]


def test_micro_batches_share_cuda_graphs_and_the_reserve_counts_them():
    job = ["--model", "llama3-8b", "--device", "cuda"]
    job += ["--parallel", "tp=8,sp=1,num_micro_batches=128"]
    answer = plan(*job)
    # The 32 layers have four stretches each that are worth recording, whatever the micro-batches.
    assert 32 * 4 <= answer["cuda_graphs"]["count"] <= 32 * 5
    reserve = answer["reserve"]
    assert reserve["cuda_graphs"] >= 10_000 * answer["cuda_graphs"]["launches"] > 0
    assert reserve["nccl"] > 0
    assert sum(reserve.values()) == answer["reserve_bytes"]


def test_a_gpu_must_hold_the_arena_and_the_whole_reserve(tmp_path):
    saved = tmp_path / "a.plan"
    answer = plan(*MINI, "--cluster", "h100:1x2", "--parallel", "dp=2", "--save", saved)
    needed = answer["peak_bytes"] + answer["reserve_bytes"]
    for memory, fits in [(needed, True), (needed - 1, False)]:
        assert plan("--plan", saved, "--memory", memory)["fits"] == fits
        (tmp_path / "c.toml").write_text(f"kind = 'h100'\nmemory = {memory}\n")
        assert plan("--plan", saved, "--cluster", tmp_path / "c.toml")["fits"] == fits


def test_auto_trains_inside_a_limit_that_data_parallelism_exceeds(tmp_path):
    job = [*MINI, "--device", "cpu", "--devices", 2]
    plain = plan(*job, "--parallel", "dp=2")
    limit = plain["peak_bytes"] * 2 // 3 + plain["reserve_bytes"]
    job += ["--memory", limit, "--save-every", 1]
    finish("train", *job, "--data", TEXT, "--steps", 3, "--out", tmp_path)
    for worker in json.loads((tmp_path / "status.json").read_text())["workers"]:
        assert worker["peak_resident_bytes"] <= limit


def test_train_takes_a_saved_plan(tmp_path):
    saved, page = tmp_path / "a.plan", tmp_path / "a.html"
    degrees = "auto,tp=2,pp=2"
    answer = plan(
        *SMALL_GPT, "--devices", 4, "--parallel", degrees, "--save", saved, "--html", page
    )
    assert "tp=2,pp=2" in answer["parallel"]
    assert answer["parallel"] in page.read_text()
    output = finish("train", "--plan", saved, "--data", TEXT, "--steps", 2, "--out", tmp_path / "a")
    assert answer["parallel"] in output
    assert f"{answer['peak_bytes']} bytes" in (tmp_path / "a/plan.txt").read_text()
    assert "It matches" in finish("verify", "--plan", saved, "--steps", 1)
    assert "--devices" in finish("plan", "--plan", saved, "--devices", 2, status=2)
    assert "another graph" in finish("plan", "--plan", saved, "--seq", 16, status=2)


def test_calibrate_writes_a_cluster_that_plan_reads(tmp_path):
    file = tmp_path / "here.toml"
    finish("calibrate", "--device", "cpu", "--devices", 2, "-o", file)
    cluster = tomllib.loads(file.read_text())
    assert (cluster["kind"], cluster["nodes"], cluster["devices_per_node"]) == ("cpu", 1, 2)
    answer = plan(*MINI, "--cluster", file, "--parallel", "dp=2")
    flops = answer["ranks"][0]["matrix_flops"]
    assert answer["step_seconds"] > flops / (cluster["rates"]["matrix_32"] * cluster["cores"])


def test_a_stored_cluster_of_version_one_is_read():
    answer = plan(*MINI, "--cluster", Path(__file__).parent / "cluster-v1.toml")
    assert (answer["devices"], answer["device"]) == (2, "cpu")
    assert 1 < answer["step_seconds"] / (answer["ranks"][0]["matrix_flops"] / 77e9) < 2


def test_a_cluster_file_changes_what_it_names(tmp_path):
    def seconds(text):
        (tmp_path / "c.toml").write_bytes(text.encode())
        job = ["--model", "gpt2-124m", "--parallel", "dp=4,zero=0,num_micro_batches=2"]
        return plan(*job, "--cluster", tmp_path / "c.toml")["seconds"]

    base = 'kind = "h100"\nnodes = 4\ndevices_per_node = 1\n'
    usual = seconds(base)
    assert seconds("\ufeff" + base.upper().replace("\n", "\r\n\r\n")) == usual
    slow = seconds(base + "[network]\nbandwidth = 4.5e9\n")
    assert slow["compute"] == usual["compute"]
    assert 5 < slow["communication"] / usual["communication"] <= 10
    racks = seconds(base + "[network]\nbandwidth = 4.5e9\n[[group]]\nnodes = 4\nbandwidth = 45e9\n")
    assert racks == usual


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nodes = 2", "c.toml:1: kind is missing"),
        ('kind = "v100"', "c.toml:1: kind must be"),
        ('kind = "h100"\nnodez = 2', "c.toml:2: nodez is not a key"),
        ('kind = "h100"\n\nnodes = 2.5', "c.toml:3: nodes must be a whole number"),
        ('kind = "h100"\nnodes = 9999999', "c.toml:2: nodes must be a whole number from 1 to 8192"),
        ('kind = "h100"\n[rates]\nbandwidth = -1', "c.toml:3: rates.bandwidth must be"),
        ('kind = "h100"\n[node]\nlatency = nan', "c.toml:3: node.latency must be"),
        ('kind = "h100"\nmemory = "80GB"', "c.toml:2: memory must be"),
        ('kind = "h100"\nnetwork = 3', "c.toml:2: network must be a table"),
        ('kind = "h100"\n[[group]]\nlatency = 1', "c.toml:2: group.nodes is missing"),
        ('kind = "h100"\nversion = 2', "c.toml:2: version must be 1"),
        ('kind = "h100"\nnodes = ', "c.toml:2:"),
    ],
)
def test_a_bad_cluster_file_names_its_key_and_line(text, message, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    assert message in finish("plan", *MINI, "--cluster", tmp_path / "c.toml", status=2)


def test_sizes_past_the_limits_and_other_mistakes_are_refused(tmp_path):
    def refusal(*words):
        return finish("plan", *words, status=2)

    assert "1 to 65536" in refusal(*MINI, "--cluster", "h100:99999999999999999999x8")
    assert "KIND:NODESxPER_NODE" in refusal(*MINI, "--cluster", "b200:1x8")
    assert "needs 16" in refusal(*MINI, "--cluster", "h100:1x8", "--devices", 16)
    assert "is for cpu" in refusal(*MINI, "--cluster", "h100:1x8", "--device", "cpu")
    gpt = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 256}
    for change, message in [
        ({"n_layer": 100000}, "limit of 4096"),
        ({"n_embd": 1 << 20, "n_layer": 4000}, "limit of 100 trillion"),
        ({"n_head": "two"}, "n_head"),
        ({"model_type": "bert"}, "bert"),
    ]:
        assert message in refusal("--model", planning.write_config(tmp_path, **gpt | change))
