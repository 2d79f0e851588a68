"""Turn a statement written for one server into those that a cluster needs.

A table `t` becomes a replicated `t_local` on every shard, under a distributed `t`. Reads and
inserts therefore stay as they are, and only statements that define or change tables come here.
"""

import re
from dataclasses import dataclass

from clickhouse_connect.driver.binding import format_str, quote_identifier

from flopledger.core.errors import StoreError

_REPLICA = "'/clickhouse/tables/{shard}/{database}/{table}', '{replica}'"
# Otherwise rows that were deleted and imported again would be dropped as a repeated block.
_KEEP_REPEATS = "replicated_deduplication_window = 0"
# A key that starts with one of these is hashed whole, or most shards would stay empty.
_OF_FEW_VALUES = ("kind", "source")
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`")
_UNCHANGED = re.compile(r"\s*(INSERT|SELECT|WITH|EXISTS|DESCRIBE|SHOW)\b", re.IGNORECASE)
_HEAD = re.compile(
    r"\s*(?P<verb>(?:CREATE(?: OR REPLACE)?|ALTER|DROP|TRUNCATE|OPTIMIZE) "
    r"(?:TABLE|(?:MATERIALIZED )?VIEW)|DELETE FROM)(?P<condition> IF (?:NOT )?EXISTS|) "
    r"`?(?P<name>\w+)`?(?P<rest>(?![\w.`]).*)",
    re.DOTALL,
)
_COLUMN_CHANGE = re.compile(r"\s*(ADD|DROP|MODIFY|RENAME|COMMENT) COLUMN (?!.*\bTTL\b)", re.DOTALL)


@dataclass(frozen=True)
class Cluster:
    name: str
    database: str

    def create_database(self) -> str:
        return f"CREATE DATABASE IF NOT EXISTS {quote_identifier(self.database)} {self._on}"

    def statements(self, statement: str) -> list[str]:
        if _UNCHANGED.match(statement):
            return [statement]
        if not (head := _HEAD.fullmatch(statement)):
            raise _unknown(statement)
        verb, name, rest = head["verb"], head["name"], head["rest"]
        # Named in full, because the other servers run it with no current database.
        target = f"{verb}{head['condition']} {self._table(name)}"
        whole, local = f"{target} {self._on}", f"{target}_local {self._on}"
        if verb == "CREATE MATERIALIZED VIEW":
            return [whole + _fed_by_local_table(rest)]
        if verb.endswith("VIEW"):
            return [whole + _with_global_subqueries(rest)]
        if verb.startswith("CREATE"):
            where = ", ".join(map(format_str, (self.name, self.database, f"{name}_local")))
            return [
                local + _replicated(rest),
                f"{whole} AS {self._table(name)}_local "
                f"ENGINE = Distributed({where}, {_sharding_key(rest)})",
            ]
        if verb == "DROP TABLE":
            return [whole + rest, local + rest]
        # The distributed table has columns of its own, but no rows, indexes or expiry.
        changes = [one for one in _split(rest) if _COLUMN_CHANGE.match(one)]
        return [local + rest] + ([whole + ",".join(changes)] if changes else [])

    @property
    def _on(self) -> str:
        return f"ON CLUSTER {format_str(self.name)}"

    def _table(self, name: str) -> str:
        return f"{quote_identifier(self.database)}.{name}"


def _unknown(statement: str) -> StoreError:
    return StoreError(f"this statement has no form for a cluster: {statement.strip()[:80]}")


def _masked(text: str, *, brackets: bool = True) -> str:
    """The text at its own length, with what is quoted or bracketed blanked out."""
    text = _QUOTED.sub(lambda quoted: "~" * len(quoted[0]), text)
    while brackets and (inner := re.search(r"\([^()]*\)", text)):
        text = text[: inner.start()] + "~" * len(inner[0]) + text[inner.end() :]
    return text


def _split(text: str) -> list[str]:
    return [text[slice(*item.span())] for item in re.finditer("[^,]+", _masked(text))]


def _replicated(definition: str) -> str:
    masked = _masked(definition)
    if not (engine := re.search(r"\bENGINE = (\w*MergeTree)(~*)", masked)):
        raise _unknown(definition)
    arguments = ", ".join(filter(None, [_REPLICA, definition[slice(*engine.span(2))][1:-1]]))
    # SETTINGS comes last, but for the table's comment.
    comment = re.search(r"\s+COMMENT ~+\s*$", masked)
    end = comment.start() if comment else len(definition)
    joint = "," if re.search(r"\bSETTINGS\b", masked) else " SETTINGS"
    return (
        f"{definition[: engine.start()]}ENGINE = Replicated{engine[1]}({arguments})"
        f"{definition[engine.end() : end]}{joint} {_KEEP_REPEATS}{definition[end:]}"
    )


def _sharding_key(definition: str) -> str:
    """The first column of the sort key. Rows that must merge share it, so they share a shard;
    and it is the job wherever a table knows the job, so a job's tables share a shard too."""
    if not (order := re.search(r"\bORDER BY (\S+)", _masked(definition))):
        raise _unknown(definition)
    key = definition[slice(*order.span(1))]
    columns = [one.strip() for one in _split(key[1:-1])] if key.startswith("(") else [key]
    # A stretch of time would send every write of the moment to one shard.
    first = next((one for one in columns if not one.startswith("toStartOf")), columns[0])
    if first in _OF_FEW_VALUES:
        first = key
    return "rand()" if first == "tuple()" else f"cityHash64(ifNull(toString({first}), ''))"


def _with_global_subqueries(query: str) -> str:
    """So that a view works for any login, whatever its distributed_product_mode."""
    masked = _masked(query, brackets=False)
    for found in reversed(list(re.finditer(r"(GLOBAL )?(NOT )?\bIN \(\s*SELECT\b", masked))):
        if not found[1]:
            query = f"{query[: found.start()]}GLOBAL {query[found.start() :]}"
    return query


def _fed_by_local_table(definition: str) -> str:
    """It sees inserts where they land, and writes through its target's distributed table."""
    masked = _masked(definition)
    if not (re.match(r"\s+TO ", masked) and (source := re.search(r"\bFROM \w+", masked))):
        raise _unknown(definition)
    return f"{definition[: source.end()]}_local{definition[source.end() :]}"
