"""Stores PyTorch's results, in float64, for the tests in this folder.

Run with cmake/requirements-bench.txt installed: python tests/oracle/make_results.py [NAME...]
A name is "models", "optimizers" or a family under cases/. The default is all of them.
"""

import json
import sys
from pathlib import Path

import torch
from model_results import model_results
from op_results import op_results
from optimizer_results import optimizer_results
from safetensors.torch import save_file

HERE = Path(__file__).parent


def store(name: str, tensors: dict[str, torch.Tensor]) -> None:
    dense = {key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()}
    path = HERE / "data" / f"{name}.safetensors"
    save_file(dense, path, {"made by": f"torch {torch.__version__}"})


def main() -> None:
    makers = {"optimizers": optimizer_results, "models": model_results}
    families = [path.stem for path in HERE.glob("cases/*.py") if path.stem != "case"]
    for name in sys.argv[1:] or [*makers, *families]:
        if name in makers:
            store(name, makers[name]())
            continue
        calls, tensors = op_results(name)
        store(f"ops-{name}", tensors)
        lines = ",\n".join(json.dumps(call) for call in calls)
        (HERE / "data" / f"ops-{name}.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
