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


def commands_of(page):
    """The arguments of each `shardwright` line in a page's `sh` blocks."""
    text = "".join(code for _, code in blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"^shardwright (.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks_and_then_commands_run_in_order(page, tmp_path):
    script = ""
    for lines_above, code in blocks(page, "python"):
        # A traceback then gives the page's own line numbers.
        script += "\n" * (lines_above - script.count("\n")) + code
    (tmp_path / f"{page.name}.py").write_text(script)
    run(sys.executable, f"{page.name}.py", cwd=tmp_path)

    shutil.copy(ROOT / "README.md", tmp_path)
    commands = commands_of(page)
    assert commands or page.name not in ("README.md", "tutorial.md")
    for command in commands:
        run(BUILD / "bin/shardwright", *command, cwd=tmp_path)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        prose = re.sub(r"```.*?```|`[^`\n]*`|^ {4}.*?$", "", page.read_text(), flags=re.S | re.M)
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def test_the_example_cluster_can_be_planned_for():
    loss = sw.Graph().parameter("w", np.ones(4, np.float32)).sum()
    assert sw.plan(loss, sw.optim.SGD(), cluster=ROOT / "examples/cluster.toml").step_seconds > 0


def test_the_manuals_reader_reads_a_checkpoint(tmp_path):
    ((_, code),) = blocks(ROOT / "docs/formats.md", "python")
    names = {}
    exec(code, names)
    values = np.arange(15.0).reshape(3, 5)
    w = sw.Graph().parameter("w", values).shard((1, 2))
    with sw.launch(sw.plan(w.sum(), sw.optim.SGD(), devices=2), "cpu") as job:
        job.save(tmp_path)
    np.testing.assert_array_equal(names["read_checkpoint"](tmp_path)["w"], values)


@pytest.mark.parametrize(
    "example",
    [
        "bert",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("resnet", "bert_onnx", "large_tables")
        ),
    ],
)
def test_imported_examples_agree_with_pytorch(example, tmp_path):
    output = run(sys.executable, ROOT / f"examples/imported/{example}.py", "--small", cwd=tmp_path)
    differences = re.findall(r"(\S+) in (?:outputs|gradients|losses|weights)", output)
    assert len(differences) == 8
    assert max(map(float, differences)) < 1e-8
