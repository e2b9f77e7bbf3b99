"""The small models that make_hf_references.py stored, and the command."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import safetensors

import shardwright as sw

DATA = Path(__file__).parent / "data/hf"
COMMAND = Path(sw.__file__).parent / "bin/shardwright"
OPTIMIZER = sw.optim.AdamW(0.01, (0.9, 0.999), 1e-3, weight_decay=0.1)


def run(*words, status=0, **env):
    result = subprocess.run(
        [COMMAND, *map(str, words)],
        capture_output=True,
        text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | env,
    )
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def load(folder, **options):
    return sw.models.from_pretrained(folder, **{"batch": 4, "seq": 12} | options)


def launch(model):
    options = {key: getattr(model, key) for key in ("devices", "num_micro_batches", "zero")}
    return sw.launch(sw.plan(model.loss, OPTIMIZER, clip_norm=1, **options), "cpu")


def reference(family):
    stored = np.load(DATA / f"{family}.npz")
    return stored, {name: stored[name].astype(np.int32) for name in ("tokens", "targets")}


def logits_of(folder, feeds):
    return sw.forward([load(folder).logits], {"tokens": feeds["tokens"]})[0]


def tensors_in(folder):
    files = folder.glob("*.safetensors")
    return {
        key: value for file in files for key, value in safetensors.deserialize(file.read_bytes())
    }


def changed(family, tmp_path, without=(), **settings):
    folder = shutil.copytree(DATA / family, tmp_path / family, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | settings
    config = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def metrics_of(out):
    return list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
