"""Where in a module something happens: the layer that is running, and the user's line."""

import dataclasses
import functools
import inspect
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch

_PACKAGES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
_CALL_OF_A_LAYER = torch.nn.Module._call_impl.__code__


@dataclasses.dataclass(frozen=True)
class Place:
    """`layer` is a path, which is empty for the module itself. `line` is as "model.py:12"."""

    layer: str
    kind: str
    line: str

    def __str__(self) -> str:
        what = f'layer "{self.layer}"' if self.layer else "the module"
        return f"{what} ({self.kind})" + (f" at {self.line}" if self.line else "")


@functools.cache
def is_users(file: str) -> bool:
    """Whether a source file belongs to neither PyTorch, Python's library nor this package."""
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return not (is_standard or file.startswith((*_PACKAGES, "<frozen", "<eval_with_key")))


class Places:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._paths = {id(layer): path for path, layer in module.named_modules()}

    def here(self) -> Place:
        """The innermost layer and the innermost line of the user's on the caller's stack."""
        layer, line = None, ""
        frame: Any = sys._getframe(1)
        while frame is not None and (layer is None or not line):
            code = frame.f_code
            if not line and is_users(code.co_filename):
                line = _line(code.co_filename, frame.f_lineno)
            elif layer is None and code is _CALL_OF_A_LAYER:
                called = frame.f_locals["self"]
                layer = called if id(called) in self._paths else None
            frame = frame.f_back
        return self.of_layer(self._module if layer is None else layer, line)

    def of_layer(self, layer: Any, line: str = "") -> Place:
        return Place(self._paths[id(layer)], type(layer).__name__, line)

    def of_state(self, name: str, line: str = "") -> Place:
        """The layer that holds a parameter or a buffer."""
        return self.of_layer(self._module.get_submodule(name.rpartition(".")[0]), line)


def line_of(function: Any) -> str:
    """Where a callable is defined, if it is written in Python."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    return _line(code.co_filename, code.co_firstlineno) if code else ""


def _line(file: str, number: int) -> str:
    return f"{Path(file).name}:{number}"
