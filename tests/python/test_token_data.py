"""What `train` makes of conversations that are too long or lack a target, and of .bin files."""

import json

import numpy as np
import pytest
from pretrained import DATA, changed, launch, load, metrics_of, run

import shardwright as sw

SEQ = 12
# A question's length, and its answer's. The third is one token too long, the fourth's answer
# begins past the sequence's end, and the fifth fills a sequence exactly.
LENGTHS = [(3, 3), (2, 3), (5, 9), (13, 2), (6, 7), (1, 2), (4, 2)]


def conversations(folder, lengths):
    """Writes them as prepared data, and gives each one's tokens and mask."""
    random = np.random.default_rng(0)
    masks = [np.arange(question + answer) >= question for question, answer in lengths]
    tokens = [random.integers(36, size=len(mask), dtype=np.uint16) for mask in masks]
    folder.mkdir()
    np.save(folder / "tokens.npy", np.concatenate(tokens))
    np.save(folder / "trained.npy", np.concatenate(masks))
    np.save(folder / "documents.npy", np.cumsum([0, *map(len, masks[:-1])]))
    manifest = json.loads((DATA.parent / "prepared-v1/prepared.json").read_text())
    manifest |= {"tokens": sum(map(len, masks)), "documents": len(masks), "chat": True}
    (folder / "prepared.json").write_text(json.dumps(manifest))
    return list(zip(tokens, masks, strict=True))


def loss_apart(documents):
    """With the beginning of each in a row of its own."""
    tokens = np.zeros((len(documents), SEQ), np.int32)
    targets = np.full_like(tokens, -100)
    for row, (ids, mask) in enumerate(documents):
        count = min(len(ids) - 1, SEQ)
        tokens[row, :count] = ids[:count]
        targets[row, :count] = np.where(mask, ids.astype(int), -100)[1 : count + 1]
    loss = load(DATA / "qwen3", batch=len(documents)).loss
    return sw.forward([loss], {"tokens": tokens, "targets": targets})[0]


def train(out, *flags, model=DATA / "qwen3", status=0):
    job = "--model", model, "--seq", SEQ, "--device", "cpu", "--lr", 0, "--out", out
    return run("train", *job, *flags, status=status)


@pytest.mark.parametrize(
    ("flags", "kept", "samples", "account"),
    [
        ((), [0, 1, 4, 5, 6], 3, "needs 14), and are left out"),
        (("--too-long", "truncate"), [0, 1, 2, 4, 5, 6], 4, "1 are truncated, and 1 with no"),
    ],
)
def test_a_conversation_is_never_trained_without_its_beginning(
    flags, kept, samples, account, tmp_path
):
    data, out = tmp_path / "data", tmp_path / "run"
    documents = conversations(data, LENGTHS)
    expected = pytest.approx(loss_apart([documents[number] for number in kept]), 1e-5)
    flags = *flags, "--data", data, "--val-data", data, "--global-batch", samples, "--devices", 2
    printed = train(out, *flags, "--epochs", 1)
    assert "2 of the 7 conversations" in printed
    assert account in printed
    run("train", "--out", out, "--resume", "--steps", 2)
    assert [step["loss"] for step in metrics_of(out)] == [expected] * 2
    assert metrics_of(out)[-1]["val_loss"] == expected
    other = "truncate" if samples == 3 else "drop"
    refusal = run("train", "--out", out, "--resume", "--steps", 3, "--too-long", other, status=2)
    assert "another --too-long" in refusal


def test_data_that_is_mostly_too_long_is_refused_unless_a_flag_says_what_to_do(tmp_path):
    documents = conversations(tmp_path / "most", [(20, 2), (2, 2), (14, 1)])
    flags = "--data", tmp_path / "most", "--global-batch", 1, "--steps", 3
    refusal = train(tmp_path / "a", *flags, status=2)
    assert "2 of the 3 conversations" in refusal
    assert "the longest needs 21" in refusal
    train(tmp_path / "b", *flags, "--too-long", "drop")
    expected = pytest.approx(loss_apart([documents[1]]), 1e-5)
    assert [step["loss"] for step in metrics_of(tmp_path / "b")] == [expected] * 3
    conversations(tmp_path / "all", [(20, 2)])
    flags = "--data", tmp_path / "all", "--too-long", "truncate"
    assert "none has an answer that early" in train(tmp_path / "c", *flags, status=2)


def test_conversations_do_not_see_each_other_in_a_model_that_is_not_packed(tmp_path):
    documents = conversations(tmp_path / "data", [(3, 3), (2, 3), (1, 2), (5, 9)])
    with launch(load(DATA / "qwen3")) as job:
        data = sw.data.tokens(tmp_path / "data", too_long="truncate")
        (step,) = job.fit(data, 1, progress=False)
        with pytest.raises(ValueError, match='"drop" or "truncate", not "cut"'):
            job.fit(sw.data.tokens(tmp_path / "data", too_long="cut"), 1)
    assert step.loss == pytest.approx(loss_apart(documents), 1e-5)


def test_samples_with_no_target_are_left_out_and_counted(tmp_path, capfd):
    # The second and third fill a sample together, and the last has one to itself. The fourth is
    # one token, which nothing predicts, and shares a sample with the fifth.
    data, out = tmp_path / "data", tmp_path / "run"
    documents = conversations(data, [(5, 6), (7, 0), (6, 0), (0, 1), (8, 4), (9, 0)])
    flags = "--data", data, "--val-data", data, "--global-batch", 1, "--devices", 2
    assert "2 of the 4 samples" in train(out, *flags, "--epochs", 2)
    expected = sorted(float(loss_apart([documents[number]])) for number in (0, 4))
    losses = [step["loss"] for step in metrics_of(out)]
    assert sorted(losses[:2]) == sorted(losses[2:]) == pytest.approx(expected, 1e-5)
    with launch(load(DATA / "qwen3", batch=2)) as job:  # Which is not packed.
        (step,) = job.fit(sw.data.tokens(data), 1, progress=False)
        assert "4 of the 6 samples" in capfd.readouterr().err
        conversations(tmp_path / "none", [(3, 0), (0, 1)])
        with pytest.raises(ValueError, match=r"no conversation .* has a target"):
            job.fit(sw.data.tokens(tmp_path / "none"), 1)
    assert step.loss == pytest.approx(loss_apart([documents[0], documents[4]]), 1e-5)


def test_in_data_too_large_to_read_at_the_start_a_step_with_no_target_is_refused(tmp_path):
    # The files are sparse. Nearly all of them is one conversation that is too long.
    data, tokens = tmp_path / "data", 50_000_001
    conversations(data, [(7, 0), (7, 0), (1, 0)])
    manifest = json.loads((data / "prepared.json").read_text())
    (data / "prepared.json").write_text(json.dumps(manifest | {"tokens": tokens}))
    np.lib.format.open_memmap(data / "tokens.npy", "w+", np.uint16, (tokens,))
    mask = np.lib.format.open_memmap(data / "trained.npy", "w+", bool, (tokens,))
    mask[12:14] = True
    mask.flush()
    flags = "--data", data, "--steps", 2, "--devices", 2
    train(tmp_path / "both", *flags, "--global-batch", 2, "--parallel", "dp=2")
    refusal = train(tmp_path / "one", *flags, "--global-batch", 1, status=1)
    assert "has no target to train on, in tokens 0-6 of" in refusal


@pytest.mark.parametrize(
    ("vocab", "dtype", "doubt"),
    [
        (70000, "uint32", "16 bits cannot hold a vocabulary of 70000"),
        (70000, "uint16", "16 bits cannot hold a vocabulary of 70000"),
        (300, "int32", "look wider"),
        (300, "int64", "look wider"),
    ],
)
def test_a_bin_of_doubtful_width_is_refused_until_a_flag_settles_it(vocab, dtype, doubt, tmp_path):
    model = changed("llama", tmp_path, vocab_size=vocab) / "config.json"
    tokens = np.random.default_rng(0).integers(vocab, size=65).astype(dtype)
    tokens.tofile(tmp_path / "a.bin")
    np.save(tmp_path / "a.npy", tokens)
    flags = "--data", tmp_path / "a.bin", "--steps", 1
    refusal = train(tmp_path / "refused", *flags, model=model, status=2)
    assert doubt in refusal
    assert "--token-dtype" in refusal
    train(tmp_path / "bin", *flags, "--token-dtype", dtype, model=model)
    train(tmp_path / "npy", "--data", tmp_path / "a.npy", "--steps", 1, model=model)
    assert metrics_of(tmp_path / "bin")[0]["loss"] == metrics_of(tmp_path / "npy")[0]["loss"]
    run("train", "--out", tmp_path / "bin", "--resume", "--steps", 2)


def test_what_a_list_of_token_files_cannot_honour_is_refused():
    with pytest.raises(TypeError, match="takes no weights"):
        sw.data.tokens({"a.npy": 0.7, "b.npy": 0.3})
    with pytest.raises(TypeError, match="each of paths"):
        sw.data.tokens([("a.npy", 0.7), ("b.npy", 0.3)])
    with pytest.raises(TypeError, match="order differs"):
        sw.data.tokens({"a.npy", "b.npy"})
    assert "dtype='uint32'" in repr(sw.data.tokens("a.bin", dtype=np.uint32))
