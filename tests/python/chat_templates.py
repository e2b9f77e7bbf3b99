"""Runs `prepare` on the chat templates of the installed `trl`, and checks it with `transformers`.

Where a template has `generation` tags, `transformers` gives the targets. For the others, each
family's turn is written down below as a header and its stop tokens, which `prepare` never sees.
"""

import collections
import importlib.metadata
import json
import re

import numpy as np
from preparing import Refused, call, make_byte_tokenizer, prepare_here, tool, turn

FOLDER = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

BAR = "\uff5c"
SENTENCE_END = f"<{BAR}end\u2581of\u2581sentence{BAR}>"
# The first whose name matches: the header of the assistant's turn, and its stop tokens. The first
# stop token is the tokenizer's "eos_token", and it is told no others.
FAMILIES = {
    "cohere": (r"<\|CHATBOT_TOKEN\|>(?:<\|START_RESPONSE\|>)?", ["<|END_OF_TURN_TOKEN|>"]),
    "deepseek": (
        f"<{BAR}Assistant{BAR}>|<{BAR}tool.outputs?.end{BAR}>(?!<{BAR}tool.output)",
        [SENTENCE_END],
    ),
    "gemma4|diffusion": (
        r"<\|turn>model\n|(?:<tool_response\|>|(?<=<turn\|>)\n)(?=wrote|<\|channel>|<\|tool_call>)",
        ["<eos>", "<turn|>", "<|tool_response>"],
    ),
    "gemma": ("<start_of_turn>model\n", ["<eos>", "<end_of_turn>"]),
    "glm": (r"<\|assistant\|>", ["<|endoftext|>", "<|user|>", "<|observation|>"]),
    "gptoss": (r"<\|start\|>assistant", ["<|return|>", "<|call|>", "<|end|>"]),
    "idefics|smolvlm": ("Assistant:", ["<end_of_utterance>"]),
    "inkling": (r"<\|message_model\|>", ["<|content_model_end_sampling|>"]),
    "llama3": (r"assistant<\|end_header_id\|>\n\n", ["<|end_of_text|>", "<|eot_id|>"]),
    "mistral|llava": (r"\[/INST\]|\[/TOOL_RESULTS\](?!\[TOOL_RESULTS\])", ["</s>"]),
    "muse": (r"<\|start\|>assistant", ["<|eot|>"]),
    "laguna": ("<assistant>", ["</assistant>"]),
    "phi3|phi4_mini": (r"<\|assistant\|>", ["<|endoftext|>", "<|end|>"]),
    "phi4": (r"assistant<\|im_sep\|>", ["<|im_end|>"]),
    "tinyllama": (r"<\|assistant\|>\n", ["</s>"]),
    "": (r"<\|im_start\|>assistant\n", ["<|endoftext|>", "<|im_end|>"]),
}
# A turn's opening may be in the generation prompt or not, by the template's mode of thinking.
OPENING = r"(?:</?think>|<\|channel>thought|\s)*"
SPECIAL = re.compile(rf"<[|{BAR}][^<>\s]+>|<[^<>\s]+\|>|</?think>|</?tool_call>|\[/?[A-Z_]{{4,}}\]")

TOOLS = [tool("tide", port="string"), tool("wind", knots="integer")]
TIDE, WIND = call("tide", "aaaaaaaa1", port="Brest"), call("wind", "bbbbbbbb2", knots=17)
HIGH = turn("tool", "said 06:10", name="tide", tool_call_id="aaaaaaaa1")
CALM = turn("tool", "said calm", name="wind", tool_call_id="bbbbbbbb2")
ASK, AGAIN = turn("user", "asks first?"), turn("user", "asks again?")
ONE, TWO = turn("assistant", "wrote one."), turn("assistant", "wrote two.")
PLAIN = {
    "one turn": [ASK, ONE],
    "three turns": [ASK, ONE, AGAIN, TWO, turn("user", "asks last?"), turn("assistant", "a")],
    "repeats": [turn(role, "assistant") for role in ["user", "assistant"] * 2],
    "spaces": [turn("user", " asks\n"), turn("assistant", '\n\u00e9 "7" \\ \n'), AGAIN, TWO],
    "ends with the user": [ASK, ONE, AGAIN],
}
RECORDS = {name: {"messages": messages} for name, messages in PLAIN.items()} | {
    "system": {"messages": [turn("system", "rules here"), ASK, ONE, AGAIN, TWO]},
    "empty answer": {"messages": [ASK, turn("assistant", ""), AGAIN, TWO]},
    "reasoning": {
        "messages": [ASK, ONE | {"thinking": "mused"}, AGAIN, TWO | {"thinking": "pondered"}]
    },
    "reasoning in the text": {
        "messages": [
            ASK,
            turn("assistant", "<think>\nmused\n</think>\n\nwrote one."),
            AGAIN,
            turn("assistant", "<think>\npondered\n</think>\n\nwrote two."),
        ]
    },
    "call": {"messages": [ASK, turn("assistant", "", tool_calls=[TIDE]), HIGH, ONE]},
    "call last": {"messages": [ASK, turn("assistant", "", tool_calls=[WIND])], "tools": TOOLS},
    "call with text": {
        "messages": [ASK, turn("assistant", "wrote first.", tool_calls=[TIDE]), HIGH, ONE],
        "tools": TOOLS,
    },
    "parallel calls": {
        "messages": [ASK, turn("assistant", "", tool_calls=[TIDE, WIND]), HIGH, CALM, ONE],
        "tools": TOOLS,
    },
    "one call after another": {
        "messages": [
            *(turn("system", "rules here"), ASK, turn("assistant", "", tool_calls=[TIDE]), HIGH),
            *(turn("assistant", "", tool_calls=[WIND]), CALM, ONE | {"thinking": "mused"}),
        ],
        "tools": TOOLS,
    },
    "ends with a result": {
        "messages": [ASK, turn("assistant", "", tool_calls=[TIDE]), HIGH],
        "tools": TOOLS,
    },
    "calls with reasoning": {
        "messages": [
            *(ASK, turn("assistant", "", tool_calls=[TIDE], reasoning_content="mused"), HIGH, ONE),
            *(AGAIN, turn("assistant", "", tool_calls=[WIND], reasoning_content="pondered"), CALM),
            TWO,
        ],
        "tools": TOOLS,
    },
}


def as_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def with_text_arguments(message):
    calls = [
        each | {"function": each["function"] | {"arguments": json.dumps(arguments)}}
        for each in message.get("tool_calls", [])
        for arguments in [each["function"]["arguments"]]
    ]
    return message | {"tool_calls": calls} if calls else message


def is_whole(record, text):
    """Whether the text has all of the record but its reasoning."""
    words = [each["function"]["name"] for each in record.get("tools", [])]
    words += [each["function"]["description"] for each in record.get("tools", [])]
    for message in record["messages"]:
        words.append(message["content"].split("</think>")[-1].strip())
        for each in message.get("tool_calls", []):
            words += map(str, each["function"]["arguments"].values())
    counts = collections.Counter(filter(None, words))
    is_printed = "'type': 'text'" in text or '"type": "text"' in text or '\\"port\\"' in text
    return not is_printed and all(text.count(word) >= count for word, count in counts.items())


def reference(tokenizer, record, is_tagged):
    """What `transformers` makes of the first form of the record that it spells whole, or None."""
    for change in (dict, with_text_arguments, as_parts):
        messages = list(map(change, record["messages"]))
        try:
            made = tokenizer.apply_chat_template(
                messages, record.get("tools"), return_assistant_tokens_mask=is_tagged
            )
        except Exception:
            continue
        if is_whole(record, tokenizer.decode(made["input_ids"])):
            return made
    return None


def check_targets(text, trained, header, stops):
    """`trained` has a flag for each character."""
    # One family ends a turn's reasoning with a stop token too, and the turn goes on.
    body = r"(?:<\|channel\|>analysis.*?<\|end\|>)?.*?"
    # Another opens a new turn without closing the text that came with a call.
    ends = "|".join([*map(re.escape, stops), r"(?=<\|turn>)"])
    pattern = f"(?:{header})({OPENING})({body}(?:{ends}))"
    expected, free = np.zeros(len(text), bool), np.zeros(len(text), bool)
    for found in re.finditer(pattern, text, re.DOTALL):
        free[slice(*found.span(1))] = expected[slice(*found.span(2))] = True
    ours, right = ("".join(np.where(each, list(text), "_")) for each in (trained & ~free, expected))
    assert ours == right, text


def check_template(name, folder):
    """Counts the records by how they were checked."""
    from transformers import PreTrainedTokenizerFast

    source = (FOLDER / f"{name}.jinja").read_text()
    header, stops = next(value for key, value in FAMILIES.items() if re.match(key, name))
    added = sorted({*SPECIAL.findall(source), *stops, "<|user|>", "<|assistant|>"})
    make_byte_tokenizer(folder, source, added, eos_token=stops[0])
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder / "model")
    is_tagged = bool(re.search(r"{%-?\s*generation", source))
    counts = collections.Counter()
    expected = {label: reference(tokenizer, each, is_tagged) for label, each in RECORDS.items()}
    assert all(expected[label] for label in PLAIN), name
    for label in (label for label in RECORDS if expected[label] is None):
        try:
            prepare_here(folder, [RECORDS[label]], "--chat")
        except Refused as refusal:
            assert "the chat template" in str(refusal)
            counts["refused"] += 1
        else:
            raise AssertionError(f"{name} cannot spell {label!r}, and it is not refused")
    labels = [label for label in RECORDS if expected[label]]
    made = prepare_here(folder, [RECORDS[label] for label in labels], "--chat")
    for label, (ids, trained) in zip(labels, made.documents, strict=True):
        right = expected[label]["input_ids"]
        last = tokenizer.decode(right[-12:]).rpartition("asks")[2]
        is_open = RECORDS[label]["messages"][-1]["role"] == "assistant" and name.startswith("glm")
        added = [tokenizer.eos_token_id] * (is_open and not last.endswith(tuple(stops)))
        assert ids == right + added, (name, label)
        if is_tagged:
            assert trained == expected[label]["assistant_masks"] + [1] * len(added), (name, label)
        else:
            # A byte that is part of a character stands for itself, so the flags line up.
            texts = [tokenizer.decode([each]) for each in ids]
            flags = np.repeat(trained, list(map(len, texts)))
            check_targets("".join(texts), flags, header, stops)
        counts["by its tags" if is_tagged else "by its family's header"] += 1
    return counts
