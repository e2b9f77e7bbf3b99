"""Runs `prepare` inside the test's process, with a tokenizer that has a token for each byte."""

import contextlib
import io
import itertools
import json
import shutil
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardwright import _prepare


class Refused(Exception):
    pass


class Made(NamedTuple):
    documents: list  # Each is its tokens, and a flag for each that is a target.
    text: str
    targets: str
    output: str
    manifest: dict


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, identity=None, **arguments):
    function = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return function | ({"id": identity} if identity else {})


def tool(name, **types):
    properties = {key: {"type": kind, "description": "Which"} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": "Looks it up", "parameters": parameters}
    return {"type": "function", "function": function}


def make_byte_tokenizer(folder, template, added=("<turn>", "<end>"), **settings):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *added])
    shutil.rmtree(folder / "model", ignore_errors=True)
    (folder / "model").mkdir(parents=True)
    tokenizer.save(str(folder / "model/tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    settings = usual | {"chat_template": template} | settings
    settings = {key: value for key, value in settings.items() if value is not None}
    (folder / "model/tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def prepare_here(folder, contents, *flags, name="in.jsonl"):
    """`contents` are records, the file's text or bytes, or None if the file is there."""
    if isinstance(contents, list):
        contents = "".join(json.dumps(record) + "\n" for record in contents)
    if contents is not None:
        (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    out, output = folder / "out", io.StringIO()
    shutil.rmtree(out, ignore_errors=True)
    words = ["prepare", folder / name, "--tokenizer", folder / "model", "--out", out, *flags]
    with (
        mock.patch.object(sys, "argv", list(map(str, words))),
        mock.patch("signal.signal"),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        status = _prepare.main()
    if status != 0:
        assert status == 2 and not list(folder.glob("out*"))
        raise Refused(output.getvalue().splitlines()[-1])
    tokens, starts = np.load(out / "tokens.npy"), np.load(out / "documents.npy")
    is_chat = (out / "trained.npy").exists()
    trained = np.load(out / "trained.npy") if is_chat else np.ones(len(tokens), bool)
    bounds = itertools.pairwise([*starts, len(tokens)])
    documents = [(tokens[a:b].tolist(), trained[a:b].tolist()) for a, b in bounds]
    tokenizer = Tokenizer.from_file(str(folder / "model/tokenizer.json"))
    texts = [tokenizer.decode(ids.tolist(), False) for ids in (tokens, tokens[trained])]
    manifest = json.loads((out / "prepared.json").read_text())
    return Made(documents, *texts, output.getvalue(), manifest)
