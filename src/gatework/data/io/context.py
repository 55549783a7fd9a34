"""The inputs to inference other than the file itself."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from gatework.data.options import ReadOptions
from gatework.data.tabular.schema import ParseState, ReadHints, TableSchema
from gatework.data.tabular.table import normalize_column_name
from gatework.data.tabular.type_inference import CellType, infer_cell_type


@dataclass(frozen=True)
class ReadContext:
    options: ReadOptions
    prior: TableSchema
    has_prior: bool
    hints: ReadHints
    state: ParseState
    is_csv: bool  # by file name; the content of a single column cannot show whether it is quoted
    chunk_rows: int | None  # None to read the whole table
    compact: bool = False  # see `read_table`
    first_line: int = 1  # the lines above it were markup

    @property
    def keep_empty_rows(self) -> bool:
        """Chunks are read for prediction, whose outputs must align with the input rows."""
        return self.chunk_rows is not None

    @cached_property
    def known_names(self) -> frozenset[str]:
        """Normalized column names from the run and the options, without positions and placeholders."""
        roles = (self.options.target, self.options.time, self.options.id)
        names = [*self.hints.column_names, *(role for role in roles if role)]
        names += [part for name in names if name not in self.prior.column_names for part in name.split(",")]
        names += self.prior.column_names
        return frozenset(
            normalize_column_name(name)
            for name in names
            if infer_cell_type(name) is CellType.TEXT and not re.fullmatch(r"all|column\d+", name)
        )

    def count_known_names(self, cells: Iterable[str]) -> int:
        return len(self.known_names and self.known_names.intersection(map(normalize_column_name, cells)))
