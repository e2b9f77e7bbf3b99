import json
import re
import shutil
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

from outside import BUILD, ROOT, blocks, run

import shardwright

TRAIN = """
import numpy as np
import shardwright as sw

g = sw.Graph()
loss = sw.ops.square(sw.nn.Linear(4, 1)(g.input("x", (8, 4))) - 3).mean()
with sw.launch(sw.plan(loss, sw.optim.SGD(0.05), devices=2), device="cpu") as job:
    losses = [job.step({"x": np.ones((8, 4))}).loss for _ in range(20)]
assert losses[-1] < losses[0] / 1000, losses
print(sw.__file__)
"""


def test_a_wheel_gives_the_module_and_the_command(tmp_path):
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-index", "--no-deps"]
    settings = ["cmake.source-dir=tests/package/prebuilt", f"cmake.define.BUILT={BUILD}"]
    prebuilt = [f"--config-settings={setting}" for setting in settings]
    run(*pip, "wheel", *offline, "--no-build-isolation", *prebuilt, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob(f"shardwright-{shardwright.__version__}-*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {f"shardwright/{name}" for name in ("py.typed", "ops.pyi", "_core.pyi")} <= names
    assert {f"shardwright/lib/{file.name}" for file in BUILD.glob("lib/*.so")} <= names

    venv = tmp_path / "venv"
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    run(*pip, "--python", python, "install", *offline, wheel, cwd=tmp_path, PYTHONPATH=None)
    (packages,) = venv.glob("lib/*/site-packages")
    # For NumPy. The .pth file that is in there, and names the build folder, is not read.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run(python, "-c", TRAIN, cwd=tmp_path, PYTHONPATH=None)
    linked = run("ldd", *packages.glob("shardwright/**/*.so"), cwd=tmp_path)
    assert str(BUILD / "lib") not in linked

    command = [venv / "bin/shardwright", "train", "--model", "gpt2-mini", "--device", "cpu"]
    flags = ["--data", ROOT / "LICENSE", "--seq", 16, "--steps", 2, "--devices", 2, "--out", "run"]
    run(*command, *flags, cwd=tmp_path, PYTHONPATH=None)
    metrics = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in metrics] == [1, 2]
    run(*command, "--no-such-flag", cwd=tmp_path, status=2, PYTHONPATH=None)

    (packages / "shardwright/lib/libshardwright.so").unlink()
    error = run(python, "-c", "import shardwright", cwd=tmp_path, status=1, PYTHONPATH=None)
    assert "libshardwright.so" in error
    assert "sudo apt-get install" in error


def test_an_sdist_has_the_sources_and_configures_without_googletest(tmp_path):
    script = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    # The back end walks even the folders that it leaves out, so small ones stand in for those.
    checkout = tmp_path / "checkout"
    shutil.copytree(
        ROOT, checkout, ignore=shutil.ignore_patterns("build", ".venv", ".git", ".*_cache")
    )
    for folder in ("build", ".venv"):
        (checkout / folder).mkdir()
        (checkout / folder / "made.txt").touch()
    run(sys.executable, "-c", script, tmp_path, cwd=checkout)
    (sdist,) = tmp_path.glob("*.tar.gz")
    run("tar", "-xf", sdist, cwd=tmp_path)
    source = tmp_path / f"shardwright-{shardwright.__version__}"
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    files = {entry["file"] for entry in commands}
    for unity in [file for file in files if "/Unity/" in file]:
        files |= set(re.findall(r'#include "(.+)"', Path(unity).read_text()))
    compiled = {file.removeprefix(f"{ROOT}/") for file in files}
    ours = {file for file in compiled if not file.startswith(("/", ".venv/", "build/"))}
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert "core/graph/graph.cc" in ours
    assert ours <= packed
    assert not any(name.startswith(("build/", ".venv/")) for name in packed)

    configure = ["cmake", "-S", source, "-B", "build", "-G", "Ninja", "-DSHARDWRIGHT_CUDA=OFF"]
    configure += ["-DSHARDWRIGHT_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    configure += ["-DSHARDWRIGHT_TESTS=OFF", "-DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON"]
    run(*configure, cwd=tmp_path)
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("CLI11", "fmt")]
    error = run(*configure, *hidden, cwd=tmp_path, status=1)
    assert "sudo apt-get install libcli11-dev libfmt-dev\n" in error


def test_a_cpp_program_trains_through_find_package(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", "first", cwd=tmp_path)
    prefix = (tmp_path / "first").rename(tmp_path / "moved")

    # The user's own header has the path of one of ours.
    (tmp_path / "core/graph").mkdir(parents=True)
    (tmp_path / "core/graph/graph.h").write_text("#error This is not Shardwright's.\n")
    ((_, project),) = blocks(ROOT / "docs/install.md", "cmake")
    (tmp_path / "CMakeLists.txt").write_text(project)
    shutil.copy(ROOT / "examples/mlp.cc", tmp_path)
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_INCLUDE_CURRENT_DIR=ON"]
    run("cmake", "-B", "build", "-G", "Ninja", *settings, cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert "step 100" in run(tmp_path / "build/mlp", cwd=tmp_path)
    assert str(prefix) in run("ldd", "build/mlp", cwd=tmp_path)
