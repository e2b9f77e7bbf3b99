"""Adds the results that bench/gpu.sh wrote to those of the same kind of GPU in bench/results/.

python bench/gpu_results.py FOLDER/nvidia-h100-80gb-hbm3.json
"""

import argparse
import json
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

Json = dict[str, Any]
KEPT = Path(__file__).resolve().parent / "results"


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")  # noqa: UP017


class Results:
    """The latest result of each case on one kind of GPU. Each change is written at once."""

    def __init__(self, path: Path, content: Json) -> None:
        self.path = path
        self.content = content

    @classmethod
    def open(cls, folder: Path, gpu: str) -> "Results":
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / (re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-") + ".json")
        if path.exists():
            return cls.read(path)
        return cls(path, {"gpu": gpu, "fake": gpu.startswith("Fake"), "host": {}, "parts": {}})

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            content = json.loads(path.read_text())
        except ValueError:
            content = None
        if not isinstance(content, dict) or not content.keys() >= {"gpu", "fake", "host", "parts"}:
            raise ValueError(f"{path} is not a file of results from bench/gpu.sh")
        return cls(path, content)

    @property
    def is_fake(self) -> bool:
        return bool(self.content["fake"])

    def set_host(self, facts: Json) -> None:
        self.content["host"] = facts | {"date": now()}
        self.write()

    def add(self, part: str, case: str, result: Json) -> None:
        cases = self.content["parts"].setdefault(part, {})
        # That time ran out before a case began says nothing new about it.
        if result["status"] != "not run" or case not in cases:
            cases[case] = result
            self.write()

    def forget(self, part: str, case: str) -> None:
        self.content["parts"].get(part, {}).pop(case, None)

    def merge(self, other: "Results") -> None:
        """Of two results of one case, the later stays."""
        if other.content["host"].get("date", "") >= self.content["host"].get("date", ""):
            self.content["host"] = other.content["host"]
        for part, cases in other.content["parts"].items():
            for case, result in cases.items():
                old = self.content["parts"].get(part, {}).get(case)
                if old is None or old["status"] == "not run" or result["date"] >= old["date"]:
                    self.add(part, case, result)
        self.write()

    def write(self) -> None:
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(self.content, indent=1) + "\n")
        draft.replace(self.path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--into", type=Path, default=KEPT, help="[bench/results]")
    options = parser.parse_args()
    for file in options.files:
        try:
            new = Results.read(file)
            if new.is_fake:
                raise ValueError(f"{file} is from a fake GPU, whose results are never kept")
            kept = Results.open(options.into, new.content["gpu"])
        except (OSError, ValueError) as error:
            parser.error(str(error))
        kept.merge(new)
        print(f"Added {file} to {kept.path}")


if __name__ == "__main__":
    main()
