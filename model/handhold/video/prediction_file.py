"""Predictions kept in a file, so that a video of any length fits in memory, and an interrupted one can go on."""

import io
import pickle
import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, Self, overload

import numpy as np

from handhold.arrays import Ints
from handhold.results import Prediction

_HEADER = struct.Struct("<qq")  # a record's index in the sequence, and its length in bytes
_FACES = -1  # the index of a record that holds faces, which many predictions share
_NUMPY_NAMES = {"dtype", "ndarray", "scalar", "_frombuffer", "_reconstruct"}


class PredictionFile(Sequence[Prediction]):
    """Opens `path`, with every prediction that was wholly written to it before."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b")
        self._offsets = array("q")
        self._faces: dict[int, Ints] = {}  # by offset
        self._faces_offsets: dict[bytes, int] = {}
        offset, size = 0, path.stat().st_size
        while offset + _HEADER.size <= size:
            index, length = self._header(offset)
            if offset + _HEADER.size + length > size:
                break
            self._note(index, offset)
            offset += _HEADER.size + length
        self._file.truncate(offset)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._offsets)

    @overload
    def __getitem__(self, index: int) -> Prediction: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prediction]: ...
    def __getitem__(self, index: int | slice) -> Prediction | list[Prediction]:
        if isinstance(index, slice):
            return [self._read(offset) for offset in self._offsets[index]]
        prediction: Prediction = self._read(self._offsets[index])
        return prediction

    def append(self, prediction: Prediction) -> None:
        record = io.BytesIO()
        _Pickler(record, self._faces_offset).dump(prediction)
        self._write(len(self), record.getvalue())

    def extend(self, predictions: Iterable[Prediction]) -> None:
        for prediction in predictions:
            self.append(prediction)

    def _faces_offset(self, value: object) -> int | None:
        if not (isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.shape[1:] == (3,)):
            return None
        if value.tobytes() not in self._faces_offsets:
            self._write(_FACES, pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        return self._faces_offsets[value.tobytes()]

    def _write(self, index: int, record: bytes) -> None:
        offset = self._file.seek(0, io.SEEK_END)
        self._file.write(_HEADER.pack(index, len(record)) + record)
        self._file.flush()
        self._note(index, offset)

    def _note(self, index: int, offset: int) -> None:
        if index == _FACES:
            self._faces[offset] = faces = self._read(offset)
            self._faces_offsets[faces.tobytes()] = offset
        else:
            self._offsets.append(offset)

    def _header(self, offset: int) -> tuple[int, ...]:
        self._file.seek(offset)
        return _HEADER.unpack(self._file.read(_HEADER.size))

    def _read(self, offset: int) -> Any:
        return _ResultUnpickler(self._file.read(self._header(offset)[1]), self._faces).load()


class _ResultUnpickler(pickle.Unpickler):
    """Builds only arrays and results, for a file that is resumed lies in a folder that others may write to."""

    def __init__(self, record: bytes, faces: dict[int, Ints]) -> None:
        super().__init__(io.BytesIO(record))
        self._faces = faces

    def persistent_load(self, offset: int) -> Ints:
        return self._faces[offset]

    def find_class(self, module: str, name: str) -> Any:
        is_result = module in ("handhold.results", "handhold.timeline") and name.isalpha() and name[0].isupper()
        if not (is_result or (module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES)):
            raise pickle.UnpicklingError(f"{module}.{name} is no part of a prediction")
        return super().find_class(module, name)


class _Pickler(pickle.Pickler):
    """Writes an object as the offset that `offset_of` gives it, if that is not None."""

    def __init__(self, file: IO[bytes], offset_of: Callable[[object], int | None]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._offset_of = offset_of

    def persistent_id(self, value: object) -> int | None:
        return self._offset_of(value)
