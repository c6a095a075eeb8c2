"""What the tabulm_*.py files need of train_tabulm.py.

They never import it. The script hands them its own names, as `table.script`, `model.script` or a `script` argument.
So a renamed copy of the script has its own model and readers used, even beside the original in one process.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    import train_tabulm

    class Script:
        """For type checkers and editors only. At run time, any name of the script can be read."""

        # Cells
        HEADER: int
        NUMERIC: int
        DATE: int
        TEXT: int
        NULLS: set[str]
        MONTHS: list[str]
        SCALES: dict[str, float]
        Table = train_tabulm.Table
        StoredNumber = train_tabulm.StoredNumber
        date_votes = staticmethod(train_tabulm.date_votes)
        Cell = train_tabulm.Cell
        column_type = staticmethod(train_tabulm.column_type)
        normalise = staticmethod(train_tabulm.normalise)
        read_column = staticmethod(train_tabulm.read_column)
        spell_number = staticmethod(train_tabulm.spell_number)
        split_words = staticmethod(train_tabulm.split_words)

        # Files of tables
        MAX_MIB: int
        READER: int
        WORKBOOK: str
        table_files = staticmethod(train_tabulm.table_files)
        read_table = staticmethod(train_tabulm.read_table)
        read_tables = staticmethod(train_tabulm.read_tables)
        read_rows = staticmethod(train_tabulm.read_rows)
        used = staticmethod(train_tabulm.used)
        held_out = staticmethod(train_tabulm.held_out)

        # The model and its inputs
        CEL: int
        CLS: int
        MSK: int
        SEP: int
        UNK: int
        STEM: int
        ROW: int
        TYPE: int
        MATCH: int
        RANKING: int
        Batch = train_tabulm.Batch
        marker = staticmethod(train_tabulm.marker)
        cell_limit = staticmethod(train_tabulm.cell_limit)
        encode_cells = staticmethod(train_tabulm.encode_cells)
        windows = staticmethod(train_tabulm.windows)
        model_width = staticmethod(train_tabulm.model_width)
        cell_states: Callable[..., Tensor]

        # Tuning and using
        PRETRAINED: str
        TUNED: str
        QA_WINDOWS: int
        GUESS: float
        learning_rate = staticmethod(train_tabulm.learning_rate)
        read_checkpoint = staticmethod(train_tabulm.read_checkpoint)
        open_model = staticmethod(train_tabulm.open_model)
        use_model = staticmethod(train_tabulm.use_model)
        _copy_extras = staticmethod(train_tabulm._copy_extras)
        json_line = staticmethod(train_tabulm.json_line)
