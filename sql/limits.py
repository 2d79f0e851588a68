"""What a user's query may cost, and the settings that it may choose."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

from flopledger.core.errors import StoreError
from flopledger.sql.engine import whole_number_setting

# ClickHouse's own codes, which its clients know.
READONLY = 164
BAD_ARGUMENTS = 36

# These shape a result or its text. None names a file or a host, or lifts a limit.
_HARMLESS = (
    r"output_format_(arrow|csv|decimal|json|markdown|native|parquet|pretty|tsv)_\w+"
    r"|format_(csv|tsv)_(delimiter|null_representation)|date_time_(in|out)put_format"
    r"|limit|offset|final|extremes|join_use_nulls|join_algorithm|session_timezone|log_comment"
    r"|prefer_column_name_to_alias|aggregate_functions_null_for_empty|transform_null_in"
    r"|do_not_merge_across_partitions_select_final|optimize_aggregation_in_order"
    r"|optimize_read_in_order|cast_string_to_dynamic_use_inference"
)
_LOWERABLE = "max_execution_time|max_result_rows|max_result_bytes|max_memory_usage|max_threads"
CHOOSABLE_SETTINGS = f"^({_HARMLESS}|{_LOWERABLE})$"


class QueryError(StoreError):
    """A query was refused or failed. `code` is ClickHouse's number for the cause."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


def refusal(reason: str) -> QueryError:
    return QueryError(f"the query was refused: {reason}", READONLY)


@dataclass(frozen=True)
class Limits:
    seconds: int = 30
    rows: int = 10_000_000
    result_mb: int = 256
    memory_mb: int = 1024
    threads: int = 4
    concurrent: int = 4
    waiting: int = 64

    @classmethod
    def from_environment(cls) -> Self:
        """Each limit has a variable, such as FLOPLEDGER_SQL_MAX_SECONDS."""
        defaults = cls()
        return cls(
            **{
                one.name: whole_number_setting(
                    f"FLOPLEDGER_SQL_MAX_{one.name.upper()}", getattr(defaults, one.name)
                )
                for one in fields(cls)
            }
        )

    @property
    def result_bytes(self) -> int:
        return self.result_mb * 2**20

    def settings(self, wanted: Mapping[str, str]) -> dict[str, str]:
        """The settings of one query. A wish for a higher limit gets the limit, not an error,
        because drivers send their own timeout with every query."""
        ceilings = {
            "max_execution_time": self.seconds,
            "max_result_rows": self.rows,
            "max_result_bytes": self.result_bytes,
            "max_memory_usage": self.memory_mb * 2**20,
            "max_threads": self.threads,
        }
        chosen = {name: str(ceiling) for name, ceiling in ceilings.items()}
        for name, value in wanted.items():
            if name in ceilings:
                chosen[name] = str(_at_most(name, value, ceilings[name]))
            elif re.fullmatch(_HARMLESS, name, re.ASCII):
                chosen[name] = value
            elif not (name == "readonly" and value in ("1", "2")):
                raise refusal(f"the setting {name[:80]!r} cannot be changed in readonly mode")
        return chosen


def _at_most(name: str, value: str, ceiling: int) -> int:
    try:
        number = math.ceil(float(value))
    except (ValueError, OverflowError):
        raise QueryError(f"{name} is {value[:40]!r}, not a number", BAD_ARGUMENTS) from None
    # ClickHouse reads 0 as no limit.
    return min(number, ceiling) if number > 0 else ceiling
