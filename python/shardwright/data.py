"""Training data that workers read themselves, for `Job.fit`.

A step's samples depend only on the seed and the step's number. Data repeats by epoch.
"""

from collections import abc as _abc
from typing import Literal as _Literal

from shardwright import _checks, _core, _dtype
from shardwright._handle import Handle as _Handle

__all__ = ["Dataset", "arrays", "tokens"]


class Dataset(_Handle[_core.Dataset]):
    """What `tokens` and `arrays` give."""

    _text: str

    def __init__(self) -> None:
        raise TypeError("a Dataset comes from sw.data.tokens or sw.data.arrays")

    def __repr__(self) -> str:
        return self._text


def _make(handle: _core.Dataset, text: str) -> Dataset:
    made = object.__new__(Dataset)
    made._handle, made._text = handle, text
    return made


def tokens(
    paths: _checks.PathLike | _abc.Iterable[_checks.PathLike],
    seed: int = 0,
    *,
    too_long: _Literal["drop", "truncate"] | None = None,
    dtype: object = None,
) -> Dataset:
    """Prepared data, token files or text, for a graph with the inputs "tokens" and "targets".

    To keep prepared documents apart it also needs "positions", as a `packed` model has.
    `too_long` and `dtype` are the command's --too-long and --token-dtype.
    """
    if isinstance(paths, _abc.Mapping):
        raise TypeError(
            "paths is a path or a list of them, and takes no weights: the files are read as one "
            "corpus. To see a file more often, list it more than once"
        )
    if isinstance(paths, set | frozenset):
        raise TypeError("paths is a set, whose order differs from run to run. Give sorted(paths)")
    given = paths if isinstance(paths, _abc.Iterable) and not isinstance(paths, str) else [paths]
    files = [_checks.path(path, "each of paths") for path in given]
    seed = _checks.integer(seed, "seed", signed=False)
    options = {
        "too_long": "" if too_long is None else _checks.text(too_long, "too_long"),
        "dtype": "" if dtype is None else _dtype.to_core(dtype).name,
    }
    shown = "".join(f", {name}={value!r}" for name, value in options.items() if value)
    handle = _core.tokens(files, seed, options["too_long"], options["dtype"])
    return _make(handle, f"tokens({files}, seed={seed}{shown})")


def arrays(
    files: _abc.Mapping[str, _checks.PathLike], seed: int = 0, shuffle: bool = True
) -> Dataset:
    """A .npy file for each input, by name. Row i of every file is one sample.

    The file of an input with no batch dimension is that input, whole.
    """
    named = {
        _checks.text(name, "an input's name"): _checks.path(file, f"the .npy file of {name!r}")
        for name, file in _checks.mapping(files, "files").items()
    }
    seed, shuffle = _checks.integer(seed, "seed", signed=False), _checks.flag(shuffle, "shuffle")
    handle = _core.array_files(named, seed, shuffle)
    return _make(handle, f"arrays({named}, seed={seed}, shuffle={shuffle})")
