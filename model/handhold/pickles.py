"""Read a pickled dictionary of arrays as data: nothing that the pickle names is imported or called."""

import pickle
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np


class _Record:
    """Stands in for every class and function that a pickle names, and only remembers what it was given."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Record]:
        # A new class each time, because a pickle can set attributes on it.
        return type("Record", (_Record,), {"name": name})


def _numbers(data: Any, dtype: _Record) -> Any:
    if isinstance(data, _Record):  # Python 3 writes bytes as a call in the old protocols.
        data = data.arguments[0]
    return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype.state[1] + dtype.arguments[0])


def _rebuilt(value: Any) -> Any:
    """What NumPy, chumpy or SciPy's column-wise sparse matrix would have made of a record, as a plain array."""
    match value:
        case list() | tuple():
            return [_rebuilt(item) for item in value]
        case _Record(name="scalar", arguments=(dtype, data)):
            return _numbers(data, dtype)[0]
        case _Record(name="_frombuffer", arguments=(data, dtype, shape, order, *_)):
            return _numbers(data, dtype).reshape(shape, order=order)
        case _Record(name="_reconstruct", state=(_, shape, dtype, fortran, data)):
            return _numbers(data, dtype).reshape(shape, order="F" if fortran else "C")
        case _Record(state={"x": array}):
            return _rebuilt(array)
        case _Record(state={"a": array, "idxs": chosen, "preferred_shape": shape}):
            return _rebuilt(array).ravel()[_rebuilt(chosen)].reshape(_rebuilt(shape))
        case _Record(state={"data": data, "indices": rows, "indptr": starts, "_shape": shape}):
            dense = np.zeros(_rebuilt(shape))
            dense[_rebuilt(rows), np.arange(dense.shape[1]).repeat(np.diff(_rebuilt(starts)))] = _rebuilt(data)
            return dense
        case _Record():
            raise ValueError(f"a pickled {value.name} is not an array")
    return value


def load_arrays(file: BinaryIO, keys: Iterable[str]) -> dict[str, Any]:
    """Those of `keys` that the dictionary has. A damaged file raises nearly anything."""
    content = _InertUnpickler(file, encoding="latin1").load()
    return {key: _rebuilt(content[key]) for key in keys if key in content}
