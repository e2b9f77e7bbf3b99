import json
import re
import shutil

import numpy as np
import pytest
from outside import BUILD, ROOT, run

import shardwright as sw


def test_plugins_build_outside_the_tree_and_run_on_workers(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", "prefix", cwd=tmp_path)
    shutil.copytree(ROOT / "examples/plugin", tmp_path / "acme")
    run(
        "cmake",
        "-S",
        "acme",
        "-B",
        ".",
        "-G",
        "Ninja",
        f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix",
        cwd=tmp_path,
    )
    run("cmake", "--build", ".", cwd=tmp_path)

    def command(*words, status=0):
        return run(tmp_path / "prefix/bin/shardwright", *words, cwd=tmp_path, status=status)

    plugins = ["--plugin", "libacme_math.so", "--plugin", "libacme.so"]
    assert "acme, on acme_math\n  Share\n    native     applies" in command("libraries", *plugins)
    for file, reason in {
        "libacme.so": 'needs "acme_math"',
        "none.so": "cannot be loaded",
        "prefix/lib/libshardwright.so": "not a plug-in",
    }.items():
        assert reason in command("libraries", "--plugin", file, status=2)

    for file in plugins[1::2]:
        sw.load_plugin(tmp_path / file)
    x = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    g, share = sw.Graph(), sw.libraries()["acme"].Share(total=2.0)
    y = share.shard(((2, 2),))(g.input("x", x.shape) * g.parameter("w", np.ones(3, np.float32)))
    loss = (y * y).sum()
    expected = 2 * np.log1p(np.exp(x)) / np.log1p(np.exp(x)).sum(1, keepdims=True)
    np.testing.assert_allclose(sw.forward(y, {"x": x}, devices=4), expected, 1e-5)
    gradients = []
    for name in ("native", "pure"):
        plan = sw.plan(loss, sw.optim.SGD(), devices=4, expansions={"acme": name})
        assert f"runs as {name}" in str(plan)
        plan.verify({"x": x})
        with sw.launch(plan, "cpu") as job:
            gradients.append(job.gradients({"x": x})["w"])
    np.testing.assert_allclose(*gradients, 1e-4)
    with pytest.raises(sw.PlanError, match="it takes float32"):
        sw.plan(
            share(g.input("wide", x.shape, "float64")), devices=4, expansions={"acme": "native"}
        )

    g.save(tmp_path / "model.sw", [loss])
    np.save(tmp_path / "x.npy", x)
    job = [
        "--model",
        "model.sw",
        "--devices",
        4,
        "--device",
        "cpu",
        "--data",
        "x=x.npy",
        "--steps",
        3,
    ]
    assert "not loaded" in command("train", *job, "--expansion", "acme=native", status=2)
    for out, flags in {"with": plugins, "without": []}.items():
        command("train", *job, *flags, "--out", out)
        first = json.loads((tmp_path / out / "metrics.jsonl").read_text().splitlines()[0])
        assert first["loss"] == pytest.approx((expected**2).sum(), 1e-5)
    logs = "".join(log.read_text() for log in tmp_path.glob("with/**/*.log"))
    assert re.findall(r"the engine ran (\d+)", logs) == ["3"] * 4
