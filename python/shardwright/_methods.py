"""The methods and operators that the ops' declarations give a Tensor."""

from shardwright import _calls, _core


class Methods(_calls.Value):
    pass


for _method in _core.methods():
    setattr(Methods, _method.name, _calls.python_function(_method, "shardwright", "Tensor"))
