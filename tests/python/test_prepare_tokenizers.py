"""`prepare` with a tokenizer whose class in `transformers` has other rules than its file."""

import json

import pytest
from preparing import prepare_here, turn
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

TEXT = "we'LL add  12 to\n\n 345, cafe\u0301"
MESSAGES = [turn("user", TEXT), turn("assistant", TEXT)]
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
LLAMA = {"tokenizer_class": "LlamaTokenizer"}


def make_tokenizer(is_byte_level):
    """Its file has the rules of SmolLM2's, or else those of Llama 2's."""
    tokenizer = Tokenizer(models.BPE())
    alphabet = ["\u2581", "\u00e9"]
    if is_byte_level:
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        steps = [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, max_token_length=4)
    tokenizer.train_from_iterator([TEXT, *TEXT.split(), "  ", " 12"], trainer)
    if is_byte_level:
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_tokens([AddedToken(t, special=True, normalized=True) for t in ("<s>", "</s>")])
    return tokenizer


@pytest.mark.parametrize(
    ("is_byte_level", "model_type", "settings", "follows_file"),
    [
        (True, "llama", {"tokenizer_class": "GPT2Tokenizer"}, False),
        (True, None, {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}, False),
        (True, "gpt2", {}, False),
        (True, "gpt2", {"tokenizer_class": "PreTrainedTokenizerFast"}, True),
        (True, "qwen2", LLAMA, False),
        (True, "qwen3", {"tokenizer_class": "Qwen2Tokenizer"}, False),
        (True, "llama", LLAMA, True),
        (True, "llama", {}, True),
        (False, "llama", LLAMA, False),
        (False, "llama", LLAMA | {"legacy": True}, False),
        (False, None, LLAMA | {"add_prefix_space": False}, False),
        (False, "mistral", LLAMA, True),
    ],
)
def test_text_is_split_as_auto_tokenizer_splits_it(
    is_byte_level, model_type, settings, follows_file, tmp_path
):
    from transformers import AutoTokenizer

    folder, own = tmp_path / "model", make_tokenizer(is_byte_level)
    folder.mkdir()
    own.save(str(folder / "tokenizer.json"))
    settings = settings | {"eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    theirs, text = AutoTokenizer.from_pretrained(folder), f"{TEXT}<s>{TEXT}"
    ((ids, _),) = prepare_here(tmp_path, [{"text": text}]).documents
    assert ids == [*theirs(text).input_ids, theirs.eos_token_id]
    assert (ids[:-1] == own.encode(text).ids) == follows_file
    ((ids, _),) = prepare_here(tmp_path, [{"messages": MESSAGES}], "--chat").documents
    assert ids == theirs.apply_chat_template(MESSAGES).input_ids
