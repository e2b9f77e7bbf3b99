"""`prepare`, against the tokenizer's own results, and training on what it writes."""

import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from pretrained import DATA, changed, launch, load, metrics_of, run
from pyarrow import parquet
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import shardwright as sw

TEXTS = ["one two three", "four, f\u00fcnf\nand  six ", "\u4e03\u2028eight nine"]
CHATML = """{% for m in messages %}
<s>{{ m.role }}
{{ m.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<s>assistant
{% endif %}"""
TURNS = [("system", "be brief"), ("user", "one"), ("assistant", "two"), ("user", "two")]
TURNS += [("assistant", "three four")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


def words(count):
    random = np.random.default_rng(0)
    return "".join(random.choice(["one", " two", " three", "\r\n", " ", "\u4e03", "77"], count))


def make_tokenizer(folder, kind="bytes", template=CHATML):
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    else:  # As Llama 2's: a mark before each text, and no cut into words.
        steps = [normalizers.Prepend("_"), normalizers.Replace(" ", "_")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else []
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 40, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator([*TEXTS, words(300)], trainer)
    folder.mkdir(exist_ok=True)
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    settings = {"eos_token": {"content": "</s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def prepare(tmp_path, name, contents, *flags, status=0):
    if contents is not None:
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    out = tmp_path / "out"
    shutil.rmtree(out, ignore_errors=True)
    words = ["prepare", tmp_path / name, "--tokenizer", tmp_path / "model", "--out", out, *flags]
    output = run(*words, status=status)
    if status != 0:
        assert not list(tmp_path.glob("out*"))
        return output
    return {path.stem: np.load(path).tolist() for path in out.glob("*.npy")}


def test_every_format_and_every_way_of_saving_gives_the_tokenizers_tokens(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "model")
    ids = [[*tokenizer.encode(text).ids, 1] for text in TEXTS]
    expected = {
        "tokens": [token for each in ids for token in each],
        "documents": [0, len(ids[0]), len(ids[0]) + len(ids[1])],
    }
    clean = lines({"id": 1, "text": text} for text in TEXTS)
    windows = "\ufeff" + clean.replace("\n", "\r\n \r\n").rstrip().replace("text", "Text")
    parquet.write_table(pa.table({"body": ["", *TEXTS]}), tmp_path / "a.parquet", row_group_size=2)
    assert prepare(tmp_path, "a.jsonl", clean) == expected
    assert prepare(tmp_path, "B.JSONL.GZ", gzip.compress(windows.encode())) == expected
    assert prepare(tmp_path, "a.parquet", None, "--field", "body") == expected


@pytest.mark.parametrize("kind", ["bytes", "marks"])
def test_a_long_text_has_the_tokens_of_the_whole(kind, tmp_path):
    tokenizer = make_tokenizer(tmp_path / "model", kind)
    text = words(60_000) + "\u4e03one" * 30_000
    expected = {"tokens": [*tokenizer.encode(text).ids, 1], "documents": [0]}
    assert prepare(tmp_path, "a.txt", "\ufeff" + text) == expected
    assert prepare(tmp_path, "a.jsonl", lines([{"text": text}])) == expected


TAGGED = CHATML.replace(
    "{{ m.content }}{{ eos_token }}",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ m.content + eos_token }}{% endif +%}",
)
# As Qwen 3's, it spells the last turn in a way of its own.
THINKING = CHATML.replace(
    "{{ m.content }}", "{{ '[]' if loop.last and m.role == 'assistant' }}{{ m.content }}"
)


@pytest.mark.parametrize(
    ("template", "last", "trained"),
    [
        (CHATML, "", ["two</s>", "three four</s>"]),
        (TAGGED, "", ["two</s>", "three four</s>"]),
        (THINKING, "[]", ["two</s>", "[]three four</s>"]),
    ],
)
def test_only_the_assistants_turns_are_trained(template, last, trained, tmp_path):
    tokenizer = make_tokenizer(tmp_path / "model", template=template)
    text = "".join(f"<s>{role}\n{content}</s>\n" for role, content in TURNS)
    made = prepare(tmp_path, "a.jsonl", lines([{"messages": MESSAGES}]), "--chat")
    assert made["tokens"] == tokenizer.encode(text.replace("three", last + "three")).ids
    chosen = np.array(made["tokens"])[made["trained"]].tolist()
    assert chosen == [token for turn in trained for token in tokenizer.encode(turn).ids]


def test_other_spellings_of_a_conversation(tmp_path):
    make_tokenizer(tmp_path / "model")
    expected = prepare(tmp_path, "a.jsonl", lines([{"messages": MESSAGES[1:3]}] * 2), "--chat")
    shared = [{"from": "human", "value": "one"}, {"from": "GPT", "value": "two"}]
    others = [{"conversations": shared}, {"prompt": "one", "completion": "two"}]
    assert prepare(tmp_path, "a.jsonl", lines(others), "--chat") == expected
    parquet.write_table(pa.table({"messages": [MESSAGES[1:3]] * 2}), tmp_path / "a.parquet")
    assert prepare(tmp_path, "a.parquet", None, "--chat") == expected


def test_a_bad_line_is_named_and_leaves_nothing(tmp_path):
    make_tokenizer(tmp_path / "model")
    good = b'{"text": "one", "prompt": "one", "completion": "two"}\r\n\r\n'
    unanswered = lines([{"messages": MESSAGES[:2]}]).encode()
    for name, contents, flags, message in [
        ("a.jsonl", good + b'{"text": "tw', [], "a.jsonl:3: it is not JSON"),
        ("a.jsonl", good + b'{"text": 2}', [], 'a.jsonl:3: it has no text in "text"'),
        ("a.jsonl", good + b'{"text": "\xe9"}', [], "a.jsonl:3: it is not UTF-8"),
        ("a.jsonl", good + b"[" * 100_000, [], "a.jsonl:3: its JSON is nested too deep"),
        ("a.jsonl", good + unanswered, ["--chat"], ":3: it has no turn"),
        ("a.jsonl", good + b'{"messages": [3]}', ["--chat"], "a.jsonl:3: its turn 1 needs"),
        ("a.txt", b"one\n" * 50_000 + b"\xff", [], "a.txt:50001: it is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(good * 9)[:-9], [], "Compressed file ended"),
        ("a.parquet", good, [], "a.parquet: Parquet magic bytes"),
        ("a.jsonl", b"\n", [], "there is no text"),
        ("missing.txt", None, [], "missing.txt"),
    ]:  # fmt: skip
        assert message in prepare(tmp_path, name, contents, *flags, status=2)
    (tmp_path / "bad.jinja").write_text("{{ messages.__class__.__mro__ }}")
    flags = ["--chat-template", tmp_path / "bad.jinja"]
    assert "unsafe" in prepare(tmp_path, "a.jsonl", good, *flags, status=2)
    full = ["--tokenizer", tmp_path / "model", "--out", tmp_path]
    assert "already there" in run("prepare", tmp_path / "a.jsonl", *full, status=2)


def with_letters(family, tmp_path):
    """A model with a token for each letter, and "9" for the end of a text."""
    folder = changed(family, tmp_path, eos_token_id=35)
    shutil.copy(DATA / "qwen3/tokenizer.json", folder)
    template = "{% for m in messages %}{{ m.content + '9' }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    return folder.rename(tmp_path / "model")


def loss_apart(folder, documents):
    """Each is (text, how many of its first tokens are no target), and is fed alone."""
    tokens = np.zeros((len(documents), 12), np.int32)
    targets = np.full_like(tokens, -100)
    for row, (text, skipped) in enumerate(documents):
        ids = ["abcdefghijklmnopqrstuvwxyz0123456789".index(letter) for letter in text]
        tokens[row, : len(ids) - 1] = ids[:-1]
        targets[row, skipped - 1 : len(ids) - 1] = ids[skipped:]
    model = load(folder, batch=len(documents))
    return sw.forward([model.loss], {"tokens": tokens, "targets": targets})[0]


def train(tmp_path, data, *flags, status=0):
    job = ["--model", tmp_path / "model", "--data", *data, "--seq", 12, "--device", "cpu"]
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    return run("train", *job, "--steps", 1, "--out", tmp_path / "run", *flags, status=status)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_packed_documents_have_the_loss_that_they_have_apart(family, tmp_path):
    folder = with_letters(family, tmp_path)
    prepare(tmp_path, "a.jsonl", lines({"text": text} for text in ["abc", "hello", "xy"]))
    expected = loss_apart(folder, [("abc9", 1), ("hello9", 1), ("xy9", 1)])
    train(tmp_path, [tmp_path / "out"], "--parallel", "cp=2,pp=2")
    assert metrics_of(tmp_path / "run")[0]["loss"] == pytest.approx(expected, 1e-5)
    with launch(load(folder, packed=True)) as job:
        (step,) = job.fit(sw.data.tokens(sorted(tmp_path.glob("out/*"))), 1, progress=False)
    assert step.loss == pytest.approx(expected, 1e-5)


def test_a_conversation_is_never_divided(tmp_path):
    folder = with_letters("qwen2", tmp_path)
    pairs = [("ab", "cd"), ("e", "fg"), ("hij", "k"), ("lm", "nopqrstuvwxyz"), ("0", "1")]
    prepare(tmp_path, "a.jsonl", lines({"prompt": a, "completion": b} for a, b in pairs), "--chat")
    short = [("ab9cd9", 3), ("e9fg9", 2), ("hij9k9", 4), ("0919", 2)]
    data = [tmp_path / "out"]
    flags = ["--val-data", *data, "--global-batch", 3, "--lr", 0]
    train(tmp_path, data, *flags)
    assert metrics_of(tmp_path / "run")[0]["val_loss"] == pytest.approx(
        loss_apart(folder, short), 1e-5
    )
    expected = loss_apart(folder, [*short, ("lm9nopqrstuvw", 3)])
    train(tmp_path, data, "--too-long", "truncate", "--global-batch", 4, "--devices", 2)
    assert metrics_of(tmp_path / "run")[0]["loss"] == pytest.approx(expected, 1e-5)


def test_stored_data_of_version_one_trains_and_damaged_or_foreign_data_is_refused(tmp_path):
    folder = with_letters("qwen2", tmp_path)
    data = shutil.copytree(DATA.parent / "prepared-v1", tmp_path / "data")
    train(tmp_path, [data])
    expected = loss_apart(folder, [("ab9cde9", 3), ("f9ghi9", 2)])
    assert metrics_of(tmp_path / "run")[0]["loss"] == pytest.approx(expected, 1e-5)

    def refused(path, old, new):
        kept = path.read_bytes()
        path.write_bytes(kept.replace(old, new))
        output = train(tmp_path, [data], status=2)
        path.write_bytes(kept)
        return output

    assert "was prepared with the tokenizer" in refused(folder / "tokenizer.json", b'"q"', b'"Q"')
    assert "format version 2" in refused(data / "prepared.json", b'"version": 1', b'"version": 2')
    assert 'trained.npy" is truncated' in refused(data / "trained.npy", b"\0\0\1\1", b"")
    assert "damaged at document" in refused(data / "documents.npy", b"\7\0", b"\77\0")
