"""`prepare` on files in each format, as programs and people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pytest
from preparing import Refused, make_byte_tokenizer, prepare_here
from tokenizers import processors

from shardwright._text.records import zstd
from shardwright._text.vocabulary import Vocabulary

TEXTS = ["Rain, then; sun", 'A "calm"\tsea\n\nf\u00fcnf \U0001f30a', " 007", "x\\y"]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
ARRAY = json.dumps(RECORDS, indent=2, ensure_ascii=False)


def table(header=("id", "text"), **options):
    text = io.StringIO()
    rows = [[str(n), each][-len(header) :] for n, each in enumerate(TEXTS)]
    csv.writer(text, **options).writerows([header, *rows])
    return text.getvalue()


FILES = {
    "compact.json": json.dumps(RECORDS),
    "windows.JSON": "\ufeff" + ARRAY.replace("\n", "\r\n"),
    "array.jsonl": ARRAY,
    "joined.json": json.dumps(RECORDS[:1]) + "\n\ufeff[]" + json.dumps(RECORDS[1:]),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "python.json": json.dumps([each | {"a": float("nan"), "b": 10**30} for each in RECORDS]),
    "array.json.zst": zstd.compress(ARRAY.encode()),
    "frames.jsonl.zst": zstd.compress(LINES[:50].encode()) + zstd.compress(LINES[50:].encode()),
    "lines.jsonl.bz2": bz2.compress(LINES.encode()),
    "lines.jsonl.xz": lzma.compress(LINES.encode()),
    "excel.csv": "\ufeff" + table(),
    "windows.csv": table(lineterminator="\n").replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + table(("Id", " Text "), delimiter=";") + ";\n\n",
    "titled.csv": "Tides,\n\n" + table(quoting=csv.QUOTE_ALL),
    "padded.csv": table(lineterminator=",,\n"),
    "one column.csv": table(["text"]),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.tsv.zst": zstd.compress(table(delimiter="\t").encode()),
    "table.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_has_the_tokens_of_its_texts(name, tmp_path):
    tokenizer = make_byte_tokenizer(tmp_path, None)
    made = prepare_here(tmp_path, FILES[name], name=name)
    assert [ids for ids, _ in made.documents] == [tokenizer.encode(t + "</s>").ids for t in TEXTS]


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_a_record_may_be_longer_than_a_read_and_than_the_csv_modules_own_limit(name, tmp_path):
    make_byte_tokenizer(tmp_path, None)
    text = "tide " * 27_000
    contents = json.dumps([{"text": text}]) if name == "a.json" else f"text\n{text}\n"
    assert prepare_here(tmp_path, contents, name=name).text == text + "</s>"


def test_json_may_be_cut_anywhere_between_two_reads(tmp_path, monkeypatch):
    make_byte_tokenizer(tmp_path, None)
    records = [{"a": [-1.5e-7, True, None, float("-inf")], "text": text} for text in TEXTS[:3]]
    for size in range(1, 100, 3):
        monkeypatch.setattr("shardwright._text.json_records._BLOCK", size)
        made = prepare_here(tmp_path, json.dumps(records, indent=1), name="a.json")
        assert made.text == "</s>".join([*TEXTS[:3], ""])


@pytest.mark.parametrize(
    ("name", "contents", "text"),
    [
        ("a.tsv", 'id\ttext\n1\t"Hi," he said\n2\t"x"\n', '<s>"Hi," he said</s><s>"x"</s>'),
        ("a.csv", 'id, text\n1, "a, b"\n2, c\n', "<s>a, b</s><s>c</s>"),
        ("a.jsonl", [{"text": "<s>a</s>"}, {"text": "<s>b"}], "<s>a</s><s>b</s>"),
        ("a.jsonl", [{"text": "a</s>b"}, {"text": None}], "<s>a</s>b</s>"),
        ("a.txt.zst", zstd.compress(b"<s>a</s>\n"), "<s>a</s>\n"),
    ],
)
def test_a_document_has_one_first_token_and_one_last(name, contents, text, tmp_path):
    tokenizer = make_byte_tokenizer(tmp_path, None)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 256)])
    tokenizer.save(str(tmp_path / "model/tokenizer.json"))
    assert prepare_here(tmp_path, contents, name=name).text == text
    encode = Vocabulary(str(tmp_path / "model")).encode_prompt
    assert encode("a", False) == encode("<s>a", False) == [256, *encode("a", True)]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "ends inside its JSON array"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', "a.json:3: it is not JSON"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', 'a.json:2: it is not JSON: a "," or'),
        ("a.json", '["a"]', "it is not a JSON object"),
        ("a.json", r'[{"text": "\ud83d"}]', "it is not UTF-8"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,a,b\n', "a.csv:4: it has 3 cell(s), and the header has"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "a.csv:2: its quotes do not pair up"),
        ("a.csv", "id,kind,body\n1,text,a\n2,text,b\n", "no header with a column among ['text']"),
        ("a.csv", "text,Text\n1,a\n", 'two columns named "text"'),
        ("a.csv", "id,text\n1,\xe9\n".encode("cp1252"), "a.csv:2: it is not UTF-8"),
        ("a.tsv", "id\ttext\n1\ta\n".encode("utf-16"), "it is not UTF-8"),
        ("a.jsonl.zst", zstd.compress(LINES.encode())[:-9], "Compressed file ended"),
        ("a.jsonl.zst", LINES, "Unknown frame descriptor"),
        ("a.dat", "id,text\n", 'a.dat" is plain text'),
    ],
    ids=lambda value: value[:12],
)
def test_a_damaged_file_is_refused_with_its_cause(name, contents, cause, tmp_path):
    make_byte_tokenizer(tmp_path, None)
    with pytest.raises(Refused) as refusal:
        prepare_here(tmp_path, contents, "--field", "text", name=name)
    assert cause in str(refusal.value)
