"""Tables of integer columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

type Column = NDArray[np.int64]
type Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Table:
    """A dataclass whose fields are int64 arrays of equal length."""

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]] | Sequence[int]) -> Self:
        """`rows` is a sequence of rows, or their values flattened in row-major order."""
        return cls(*np.array(rows, dtype=np.int64).reshape(-1, len(fields(cls))).T.copy())

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(table, column.name) for table in tables]) for column in fields(cls)))

    def get_columns(self) -> dict[str, Column]:
        return {column.name: getattr(self, column.name) for column in fields(self)}

    def take(self, rows: Column | Mask | slice) -> Self:
        return type(self)(*(column[rows] for column in self.get_columns().values()))

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))
