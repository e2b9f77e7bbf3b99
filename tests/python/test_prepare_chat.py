"""`prepare` on conversations: the records that it reads, and the targets that it finds."""

import csv
import io
import json

import chat_templates
import pyarrow as pa
import pytest
from preparing import Refused, call, make_byte_tokenizer, prepare_here, tool, turn
from pretrained import run
from pyarrow import parquet

PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
LISTING = "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"


def each_turn(body):
    return "{% for m in messages %}<turn>{{ m.role }}\n" + body + "<end>{% endfor %}" + PROMPT


CHATML = each_turn("{{ m.content }}")
WITH_TOOLS = LISTING + each_turn("{{ m.content }}" + CALLS)
HELLO, HI = turn("user", "Hello"), turn("assistant", "Hi")
TIDE, WIND = call("tide", port="Brest"), call("wind", knots=17)
TOOLS = [tool("tide", port="string"), tool("wind", knots="integer")]
ASKED = [HELLO, turn("assistant", "", tool_calls=[TIDE]), turn("tool", "06:10"), HI]
SPELT = '<call>{"name": "tide", "arguments": {"port": "Brest"}}</call><end>'


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


def calling(*calls, content=""):
    return {"messages": [HELLO, turn("assistant", content, tool_calls=list(calls))]}


def as_text(item, **options):
    arguments = json.dumps(item["function"]["arguments"], **options)
    return item | {"function": item["function"] | {"arguments": arguments}}


PLAIN = {"messages": [HELLO, HI]}
BRIEF = {"messages": [turn("system", "Be brief"), HELLO, HI]}
CALLED = {"messages": ASKED, "tools": TOOLS}
SECOND = {"messages": [HELLO, HI | {"weight": 0}, HELLO, HI]}
BARE = json.dumps(TIDE["function"])
SHARED_CALL = shared(
    ("human", "Hello"),
    ("function_call", BARE),
    ("observation", "06:10"),
    ("gpt", "Hi"),
)
LEGACY_CALL = turn("assistant", None, function_call=as_text(TIDE)["function"])


@pytest.mark.parametrize(
    ("record", "same", "flags"),
    [
        ({"instruction": "Hello", "input": "", "output": "Hi", "prompt": "no"}, PLAIN, []),
        ({"instruction": "Hello", "input": None, "output": "Hi", "system": "Be brief"}, BRIEF, []),
        ({"instruction": "Add", "input": "2, 3", "output": 5},
         {"prompt": "Add\n\n2, 3", "completion": "5"}, []),
        ({"instruction": "Add", "context": "2, 3", "response": "5"},
         {"prompt": "Add\n\n2, 3", "completion": "5"}, []),
        ({"instruction": "Hello", "output": "Hi", "history": [["Hello", "Hi"]]},
         {"messages": [HELLO, HI] * 2}, []),
        ({"prompt": [HELLO], "completion": [HI]}, PLAIN, []),
        ({"prompt": [HELLO, HI, HELLO], "completion": [HI]}, SECOND, []),
        ({"prompt": "Hello", "chosen": [HELLO, HI]}, PLAIN, ["--response-field", "chosen"]),
        ({"Q": "Hello", "a": "Hi", "system": "Be brief", "messages": 1}, BRIEF,
         ["--prompt-field", "q", "--response-field", "a"]),
        ({"system": "Hello", "a": "Hi"}, PLAIN, ["--prompt-field=system", "--response-field=a"]),
        ({"turns": json.dumps([HELLO, HI])}, PLAIN, ["--field", "turns"]),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Hello", "Hi"]}}, PLAIN, []),
        (BRIEF | {"system": "Be brief", "tools": "", "prompt": "no"}, BRIEF, []),
        ({"messages": [turn("user", parts("Hel", "lo")), turn("assistant", parts("Hi"))]},
         PLAIN, []),
        ({"messages": [HELLO, turn("assistant", None, refusal="Hi", tool_calls=[])]}, PLAIN, []),
        ({"conversations": SHARED_CALL, "tools": json.dumps(TOOLS)}, CALLED, []),
        ({"messages": [HELLO, LEGACY_CALL, turn("function", "06:10"), HI], "functions": TOOLS},
         CALLED, []),
        (calling(as_text(TIDE, indent=1), content=None), calling(TIDE), []),
        (calling(as_text(as_text(TIDE))), calling(TIDE), []),
        (calling(TIDE["function"], WIND["function"]), calling(TIDE, WIND), []),
        (calling(call("tide", port="Brest", knots=None)) | {"tools": TOOLS},
         calling(TIDE) | {"tools": TOOLS}, []),
        (calling(content=[{"type": "text", "value": "Hi"}, {"type": "tool_call", "value": BARE}]),
         calling(TIDE, content="Hi"), []),
        (PLAIN | {"tools": [{"name": "tide", "parameters": '{"anyOf": [{"enum": null}]}'}]},
         PLAIN | {"tools": [{"name": "tide", "parameters": {"anyOf": [{}]}}]}, []),
        ({"messages": [HELLO, HI | {"loss_weight": 0.0}, HELLO, HI | {"train": True}]}, SECOND, []),
        ({"messages": ASKED, "tools": list(map(json.dumps, TOOLS))}, CALLED, []),
    ],
)  # fmt: skip
def test_each_kind_of_record_has_the_tokens_of_its_messages(record, same, flags, tmp_path):
    make_byte_tokenizer(tmp_path, WITH_TOOLS)
    expected = prepare_here(tmp_path, [same], "--chat").documents
    assert prepare_here(tmp_path, [record], "--chat", *flags).documents == expected


def test_a_conversation_is_the_same_in_parquet_and_in_a_table(tmp_path):
    make_byte_tokenizer(tmp_path, WITH_TOOLS)
    records = [calling(TIDE) | {"tools": TOOLS[:1]}, calling(WIND) | {"tools": TOOLS[1:]}, SECOND]
    expected = prepare_here(tmp_path, records, "--chat").documents
    table = pa.Table.from_pylist(records)
    assert "'knots': None" in str(table.to_pylist())
    parquet.write_table(table, tmp_path / "a.parquet")
    assert prepare_here(tmp_path, None, "--chat", name="a.parquet").documents == expected
    text = io.StringIO()
    rows = [[json.dumps(each["messages"]), json.dumps(each.get("tools"))] for each in records]
    rows = [["messages", "tools", "id"], *([*row, "1"] for row in rows), ["", "", "Total"]]
    csv.writer(text).writerows(rows)
    made = prepare_here(tmp_path, text.getvalue(), "--chat", name="a.csv")
    assert made.documents == expected and "1 empty document(s) are left out" in made.output
    with pytest.raises(Refused, match="its turns is not JSON"):
        prepare_here(tmp_path, f'prompt,completion\n[a],"{[HI]}"', "--chat", name="a.csv")


TWICE = {"messages": [HELLO, HI, HELLO, turn("assistant", "Bye")]}
ROLES = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
LAST_THINKS = "{% if loop.last %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}" + CALLS
ONE_OR_OTHER = "{{ raise_exception('both') if m.tool_calls and m.content and m.thinking }}"
THOUGHT = {"messages": [HELLO, ASKED[1] | {"thinking": "Look"}, ASKED[2], HI | {"reasoning": "So"}]}
ARGUMENTS = "{% for c in m.tool_calls or [] %}{{ c.function.arguments BY }}{% endfor %}"
TAGGED = each_turn(
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}"
)
REVERSED = CHATML.replace("in messages", "in messages | reverse")
SKIPS_EMPTY = CHATML.replace("in messages", "in messages if m.content")


@pytest.mark.parametrize(
    ("template", "record", "targets", "stops"),
    [
        (CHATML, SECOND, "Hi<end>", "<end>"),
        (TAGGED, SECOND, "Hi", "<end>"),
        (CHATML.replace(PROMPT, ""), TWICE, "Hi<end>Bye<end>", "<end>"),
        ("{{ raise_exception('one') if messages[2] }}" + CHATML, PLAIN, "Hi<end>", "<end>"),
        (each_turn("{{ m.content | upper }}"), PLAIN, "HI<end>", "<end>"),
        (each_turn("{{ m.content | lower | capitalize }}"), TWICE, "Hi<end>Bye<end>", "<end>"),
        (each_turn("{{ m.content | tojson(True) }}"), PLAIN, '"Hi"<end>', "<end>"),
        (each_turn("{{ m.content[0].text }}"), PLAIN, "Hi<end>", "<end>"),
        (SKIPS_EMPTY, {"messages": [HELLO, HI, turn("user", ""), HI]}, "Hi<end>Hi<end>", "<end>"),
        (CHATML, {"messages": [HI, HI, HELLO]}, "Hi<end>Hi<end>", "<end>"),
        (CHATML, {"messages": [turn("user", "<turn>assistant\nHi<end>"), HI]}, "Hi<end>", "<end>"),
        (CHATML, {"messages": [HELLO, turn("assistant", "a<end>b")]}, "a<end>b<end>", "<end>"),
        (WITH_TOOLS, calling(call("tide", port=None)) | {"tools": TOOLS},
         SPELT.replace('"Brest"', "null"), "<end>"),
        (ROLES, TWICE, "Hi<user>Bye</s>", "</s><user>"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", TWICE,
         "Hi\nBye\n</s>", "</s>"),
        (each_turn(ONE_OR_OTHER + LAST_THINKS), THOUGHT,
         SPELT + "<think>So</think>Hi<end>", "<end>"),
        (each_turn("{{ m.content }}" + ARGUMENTS.replace("BY", "| tojson")),
         calling(as_text(TIDE), as_text(WIND)), '{"port": "Brest"}{"knots": 17}<end>', "<end>"),
        (each_turn("{{ m.content }}" + ARGUMENTS.replace("BY", "")), calling(as_text(TIDE)),
         '{"port": "Brest"}<end>', "<end>"),
        (each_turn("{{ m.content }}" + ARGUMENTS.replace("BY", "+ ';'")), calling(WIND),
         '{"knots": 17};<end>', "<end>"),
        (each_turn("{{ m.content }}{{ mark if m.role == 'assistant' }}"),
         PLAIN | {"chat_template_kwargs": {"mark": "!"}}, "Hi!<end>", "<end>"),
    ],
)  # fmt: skip
def test_targets_are_what_the_assistant_wrote(template, record, targets, stops, tmp_path):
    added = ["<turn>", "<end>", "<user>", "<assistant>", "<call>", "</call>"]
    tokenizer = make_byte_tokenizer(tmp_path, template, added)
    made = prepare_here(tmp_path, [record], "--chat")
    assert made.targets == targets
    assert tokenizer.decode(made.manifest["stop_tokens"], False) == stops
    assert made.manifest["chat_templates"] == {"default": template}
    assert ("removes the reasoning of 1 turn" in made.output) == (record is THOUGHT)


KNOWN_ROLES = CHATML.replace("in messages", "in messages if m.role in ['user', 'assistant']")
FIRST_CALL = each_turn("{{ m.content }}" + CALLS.replace("or []", "or [] if c.id != 'b'"))
NAMES_ONLY = each_turn("{{ m.content }}" + CALLS.replace("| tojson", ".name"))
IMAGE = turn("user", [{"type": "image_url", "image_url": {"url": "a.png"}}, *parts("Hello")])


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (REVERSED, TWICE, "changes the order of the turns"),
        (CHATML, calling(TIDE), 'leaves out the call of "tide" in turn 2'),
        (CHATML, PLAIN | {"tools": TOOLS}, 'leaves out the tool "tide", the tool "wind"'),
        (KNOWN_ROLES, BRIEF, "leaves out the system prompt in turn 1"),
        (KNOWN_ROLES, {"messages": [HELLO, turn("critic", "Hello"), HI]}, "critic text in turn 2"),
        (FIRST_CALL, calling(TIDE, TIDE | {"id": "b"}), 'the call of "tide" in turn 2'),
        (NAMES_ONLY, calling(TIDE), 'the arguments of "tide" in turn 2'),
        (NAMES_ONLY, calling(WIND), 'the arguments of "wind" in turn 2'),
        (each_turn("{{ m.content if not m.tool_calls }}" + CALLS), calling(TIDE, content="Hello"),
         "the assistant text in turn 2"),
        (each_turn("{{ m.content[:4] }}"), PLAIN, "the user text in turn 1"),
        ("{{ tools[0].function.name }}{{ raise_exception('no ids') }}",
         PLAIN | {"tools": [{"name": "tide"}]}, "refuses it: no ids"),
        (WITH_TOOLS, {"messages": [IMAGE, HI]}, 'turn 1 has a part of the type "image_url"'),
        (WITH_TOOLS, calling({"name": "tide", "arguments": "{port"}), 'its turn 2 is not JSON'),
        (WITH_TOOLS, calling({"arguments": {}}), 'must be an object with a "name"'),
        (WITH_TOOLS, {"messages": [HELLO, HI | {"weight": 0.5}]}, '"weight" 0.5, and not 0 or 1'),
        (WITH_TOOLS, {"messages": [HELLO, HI | {"weight": 0}]}, "no turn of the assistant's"),
        (WITH_TOOLS, {"prompt": "a", "completion": "b", "label": False}, '"label" is false'),
        (WITH_TOOLS, {"question": "a", "answer": "b"}, "['question', 'answer']; name the turns"),
    ],
)  # fmt: skip
def test_a_record_that_would_lose_a_part_is_refused_by_name(template, record, cause, tmp_path):
    make_byte_tokenizer(tmp_path, template)
    with pytest.raises(Refused, match=r"in\.jsonl:1: ") as refusal:
        prepare_here(tmp_path, [record], "--chat")
    assert cause in str(refusal.value)


def test_show_marks_the_targets_and_needs_no_folder(tmp_path):
    make_byte_tokenizer(tmp_path, CHATML)
    spelt = "<turn>user\nHello<end><turn>assistant\nHi<end>"
    shown = spelt + spelt.replace("Hi<end>", "\u27e6Hi<end>\u27e7") + "\n"
    made = prepare_here(tmp_path, [SECOND, TWICE], "--chat", "--show", 1)
    assert shown in made.output and "Bye" not in made.output and len(made.documents) == 2
    flags = ["--tokenizer", tmp_path / "model", "--chat", "--show", 5]
    output = run("prepare", tmp_path / "in.jsonl", *flags)
    assert shown in output and "\u27e6Bye<end>\u27e7" in output and "Prepared" not in output
    output = run("prepare", tmp_path / "in.jsonl", *flags, PYTHONIOENCODING="ascii")
    assert r"\u27e6Bye<end>\u27e7" in output


ENDS = CHATML.replace("<end>", "{{ eos_token }}")
NAMED = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": WITH_TOOLS}]
QUOTING = {"messages": [turn("user", "a<end>b</s>"), turn("assistant", "<turn><think>")]}
LISTED = {"256": {"content": "<s>", "special": True}, "260": {"content": "<think>"}}
SETTINGS = [
    ({"chat_template": NAMED}, {}, CALLED),
    ({"chat_template": NAMED}, {}, PLAIN),
    ({}, {"chat_template.jinja": ENDS, "additional_chat_templates/tool_use.jinja": WITH_TOOLS},
     CALLED),
    ({"chat_template": ENDS, "tokenizer_class": None, "eos_token": None, "bos_token": None},
     {"config.json": '{"model_type": "gpt2", "eos_token_id": 260}'}, PLAIN),
    ({"chat_template": ENDS}, {"special_tokens_map.json": '{"eos_token": "<end>"}'}, PLAIN),
    ({"added_tokens_decoder": LISTED}, {}, QUOTING),
    ({"additional_special_tokens": ["<think>"]}, {}, QUOTING),
    ({}, {"added_tokens.json": '{"<think>": 260}'}, QUOTING),
    ({"chat_template": "{{ boi_token }}" + CHATML, "extra_special_tokens": {"boi_token": "<i>"}},
     {}, PLAIN),
    ({"sanitize_control_tokens": True}, {}, QUOTING),
    ({"split_special_tokens": True}, {}, {"text": "a</s>b"}),
]  # fmt: skip
# One of each shape. tests/long runs them all.
SPREAD = """cohere2 deepseekv3 gemma3 gemma4_v5 glm4_7 glm4moe_training gptoss idefics3 inkling
llama3_1 llama3_1_v2 mistral_7b_v0_3 olmo3_instruct phi3 qwen3 qwen3_6 qwen3_training smollm3"""


@pytest.mark.parametrize("case", [*SETTINGS, *SPREAD.split()])
def test_tokens_are_those_of_transformers(case, tmp_path):
    """They share a function, since each function's process pays for importing `transformers`."""
    from transformers import AutoTokenizer

    if isinstance(case, str):
        assert chat_templates.check_template(case, tmp_path).total() == len(chat_templates.RECORDS)
        return
    settings, files, record = case
    added = ["<turn>", "<end>", *["<|endoftext|>"] * ("config.json" in files)]
    make_byte_tokenizer(tmp_path, CHATML, added, **settings)
    for name, text in files.items():
        (tmp_path / "model" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "model" / name).write_text(text)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "model")
    ((ids, trained),) = prepare_here(tmp_path, [record], *["--chat"] * ("text" not in record))[0]
    if "text" in record:
        assert ids == [*theirs(record["text"]).input_ids, theirs.eos_token_id]
        return
    assert ids == theirs.apply_chat_template(record["messages"], record.get("tools")).input_ids
    targets = theirs.decode([each for each, flag in zip(ids, trained, strict=True) if flag])
    assert targets == SPELT * (record is CALLED) + theirs.decode(ids).split("assistant\n")[-1]
