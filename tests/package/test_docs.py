import re
import shlex
import shutil
import sys

import numpy as np
import pytest
from outside import BUILD, ROOT, blocks, run

import shardwright as sw

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda file: file.stem)
def test_examples_verify_and_learn(example, tmp_path):
    output = run(sys.executable, "-W", "error", example, cwd=tmp_path)
    (difference,) = re.findall(r"difference from one device: (\S+)", output)
    assert float(difference) < 1e-9
    losses = [float(loss) for loss in re.findall(r"step +\d+ +loss (\S+)", output)]
    assert losses[-1] < losses[0] / 4


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks_run_in_order(page, tmp_path):
    script = ""
    for lines_above, code in blocks(page, "python"):
        # A traceback then gives the page's own line numbers.
        script += "\n" * (lines_above - script.count("\n")) + code
    (tmp_path / f"{page.name}.py").write_text(script)
    run(sys.executable, f"{page.name}.py", cwd=tmp_path)


def test_the_manuals_reader_reads_a_checkpoint(tmp_path):
    ((_, code),) = blocks(ROOT / "docs/formats.md", "python")
    names = {}
    exec(code, names)
    values = np.arange(15.0).reshape(3, 5)
    w = sw.Graph().parameter("w", values).shard((1, 2))
    with sw.launch(sw.plan(w.sum(), sw.optim.SGD(), devices=2), "cpu") as job:
        job.save(tmp_path)
    np.testing.assert_array_equal(names["read_checkpoint"](tmp_path)["w"], values)


def test_the_readmes_commands_run_in_order(tmp_path):
    readme = ROOT / "README.md"
    shutil.copy(readme, tmp_path)
    text = "".join(code for language in ("", "sh") for _, code in blocks(readme, language))
    commands = re.findall(r"^shardwright (.*)", text.replace("\\\n", " "), re.MULTILINE)
    assert commands
    for command in commands:
        run(BUILD / "bin/shardwright", *shlex.split(command, comments=True), cwd=tmp_path)


@pytest.mark.parametrize("example", ["resnet", "bert", "bert_onnx", "large_tables"])
def test_imported_examples_agree_with_pytorch(example, tmp_path):
    output = run(sys.executable, ROOT / f"examples/imported/{example}.py", "--small", cwd=tmp_path)
    differences = re.findall(r"(\S+) in (?:outputs|gradients|losses|weights)", output)
    assert len(differences) == 8
    assert max(map(float, differences)) < 1e-8
