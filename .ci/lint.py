"""Runs clang-format, ruff, mypy and clang-tidy.

The first three are quick, and see every file. clang-tidy reads the sources in the groups in which
they are compiled, and sees each group that reaches a file that differs from the base commit. It
skips those that it has found clean before with the same text, headers, flags and checks.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwright-lint"
# A change to one of these can change what clang-tidy says of any file.
SETTINGS = {ROOT / ".clang-tidy", ROOT / "cmake/folders.cmake", Path(__file__).resolve()}


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def git_files(command: str, *arguments: str) -> set[Path]:
    return {ROOT / name for name in output_of("git", command, "-z", *arguments).split("\0") if name}


def changed_files(base: str | None) -> set[Path] | None:
    """What differs from the merge base with `base` or the upstream branch; None stands for all."""
    merge_base = subprocess.run(
        ["git", "merge-base", "HEAD", base or "@{upstream}"], capture_output=True, text=True
    )
    if merge_base.returncode != 0:
        if base:
            sys.exit(f"There is no common commit with {base}. {merge_base.stderr}")
        return None
    changed = git_files("diff", "--name-only", merge_base.stdout.strip())
    changed |= git_files("ls-files", "--others", "--exclude-standard")
    # A fresh clone equals its upstream, which says nothing about what is new in it.
    return None if not changed or changed & SETTINGS else changed


@cache
def direct_includes(file: Path) -> list[Path]:
    names = re.findall(r'^#include ["<](.+?)[">]', file.read_text(), re.MULTILINE)
    folders = (ROOT, BUILD, BUILD / "include", file.parent)
    places = [folder / name for name in names for folder in folders]
    return [place for place in places if place.is_file()]


def with_includes(source: Path) -> set[Path]:
    found, waiting = {source}, [source]
    while waiting:
        new = set(direct_includes(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def compile_flags() -> dict[Path, list[str]]:
    """Each source's flags, without the precompiled header, which is GCC's own."""
    flags = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = iter(shlex.split(entry["command"])[1:])
        kept = []
        for word in words:
            if word in ("-o", "-c", "-include"):
                next(words)
            elif word == f"-I{BUILD}":
                kept.append(f"-isystem{BUILD}")  # Generated headers are not ours to lint.
            else:
                kept.append(word)
        flags[Path(entry["file"]).resolve()] = [*kept, "-Wno-unknown-warning-option"]
    return flags


def tidy(source: Path, flags: list[str], version: str) -> bool:
    digest = hashlib.sha256(f"{version} {source} {flags}".replace(str(ROOT), "").encode())
    for file in sorted(with_includes(source) | SETTINGS):
        digest.update(file.read_bytes().replace(bytes(ROOT), b""))
    clean = CACHE / digest.hexdigest()
    if clean.exists():
        return True
    command = ["clang-tidy", "--quiet", str(source), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 0:
        clean.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def tidy_all(files: list[Path], base: str | None, jobs: int) -> bool:
    flags = compile_flags()
    ours = {file for file in files if file.suffix == ".cc"}
    # A file of the unity build is generated, and only includes some of ours.
    members = {source: ours & {source, *direct_includes(source)} for source in flags}
    sources = sorted(
        (source for source in flags if members[source]), key=lambda s: -len(members[s])
    )
    unbuilt = sorted(str(file.relative_to(ROOT)) for file in ours.difference(*members.values()))
    if unbuilt:
        print("clang-tidy skips what this machine does not build:", *unbuilt)
    changed = changed_files(base)
    chosen = [source for source in sources if changed is None or with_includes(source) & changed]
    print(f"clang-tidy: {len(chosen)} of {len(sources)} groups", flush=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    version = output_of("clang-tidy", "--version").partition("Host CPU")[0]
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(lambda source: tidy(source, flags[source], version), chosen))
    return bool(sources) and all(results)


def check(command: list[str], files: list[Path]) -> bool:
    print(f"{' '.join(command)}: {len(files)} files", flush=True)
    return not files or subprocess.run([*command, *files]).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", help="a commit or a branch; by default, the upstream branch")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()

    os.chdir(ROOT)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    listed = git_files("ls-files", "--cached", "--others", "--exclude-standard")
    files = sorted(file for file in listed if file.is_file())
    cpp = [file for file in files if file.suffix in (".cc", ".h", ".cu")]
    python = [file for file in files if file.suffix == ".py"]
    # mypy reads the package in the build folder, where the generated stubs are beside it.
    unscripted = (ROOT / "tests", ROOT / "python/shardwright")
    scripts = [file for file in python if not any(map(file.is_relative_to, unscripted))]
    results = [
        check(["clang-format-14", "--dry-run", "--Werror"], cpp),
        check(["ruff", "format", "--check"], python),
        check(["ruff", "check"], python),
        check(["mypy"], [BUILD / "python/shardwright", *scripts]),
        tidy_all(cpp, args.base, args.jobs),
    ]
    print("Lint is clean." if all(results) else "Lint failed.")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
