"""Stores PyTorch's results, in float64, for the tests in this folder.

Run with cmake/requirements-bench.txt installed: python tests/oracle/make_results.py
"""

from pathlib import Path

import torch
from model_results import model_results
from op_results import op_results
from optimizer_results import optimizer_results
from safetensors.torch import save_file


def main() -> None:
    makers = {"ops": op_results, "optimizers": optimizer_results, "models": model_results}
    for name, make in makers.items():
        tensors = {key: tensor.detach().contiguous().clone() for key, tensor in make().items()}
        path = Path(__file__).parent / "data" / f"{name}.safetensors"
        save_file(tensors, path, {"made by": f"torch {torch.__version__}"})


if __name__ == "__main__":
    main()
