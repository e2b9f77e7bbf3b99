"""The rules for splitting text that `transformers` takes from a tokenizer's class.

For some classes, `AutoTokenizer` reads only the vocabulary and the merges from tokenizer.json, and
has its own normalizer and pre-tokenizer. SmolLM2's file isolates digits and its class does not;
Llama 2's file puts a space after each special token and its class does not. A model is served with
the tokens of its class, so it must be trained on those.
"""

from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

_GPT2, _LLAMA, _QWEN2 = "GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer"
# These model types use the class that their files name, or else the one that is given here.
_DEFAULT_CLASSES = {"": "", "llama": "", "gpt2": _GPT2, "qwen3": _QWEN2, "qwen3_moe": _QWEN2}
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _class_of(settings: dict[str, Any], config: dict[str, Any]) -> str:
    model_type = str(config.get("model_type") or "")
    if model_type == "qwen2":  # Many of its published files name a wrong class.
        return _QWEN2
    if model_type not in _DEFAULT_CLASSES:
        return ""
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    return str(named or _DEFAULT_CLASSES[model_type]).removesuffix("Fast")


def apply_rules(tokenizer: Tokenizer, settings: dict[str, Any], config: dict[str, Any]) -> None:
    """The file's own rules stay for any other class, or if its vocabulary is of another kind."""
    if not isinstance(tokenizer.model, models.BPE):
        return
    name, has_prefix = _class_of(settings, config), settings.get("add_prefix_space")
    is_byte_level = "ByteLevel" in repr(tokenizer.pre_tokenizer)
    if name == _GPT2 and is_byte_level:
        tokenizer.normalizer = normalizers.Sequence([])
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(has_prefix))
    elif name == _QWEN2 and is_byte_level:
        words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(has_prefix), use_regex=False)
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    elif name == _LLAMA and not is_byte_level:
        scheme = "never" if has_prefix is False else "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = normalizers.Sequence([])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        return
    tokenizer.model.dropout, tokenizer.model.ignore_merges = None, False
    tokenizer.add_tokens([])  # It matches the added tokens anew, under the new normalizer.
