"""Decide whether a statement only reads the store.

`readonly` is not enough: it lets a query read files, and the embedded engine write them. So the
statement is checked as the engine itself prints it, with no comments and one spelling of each
name, and the text that was checked is the text that runs.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from clickhouse_connect.driver.binding import format_str

from flopledger.sql.limits import BAD_ARGUMENTS, CHOOSABLE_SETTINGS, QueryError, refusal

_STRING = r"'(?:[^'\\]|\\.)*'"
_QUOTED_NAME = r"`(?:[^`\\]|\\.)*`"
# Comments and the other ways to quote match nothing here, so they cannot hide a name.
_TOKEN = re.compile(
    rf" *(?:{_STRING}|{_QUOTED_NAME}|\{{\w+:Identifier\}}|\w+"
    r"|(?!--|/\*|//)[-+*/%(),.:<=>!?@^|\[\]{}])",
    re.ASCII | re.DOTALL,
)
_READING = re.compile(
    r"(EXPLAIN( [A-Z]+)*( \w+ = \w+,?)* )?\(*(SELECT|WITH) |DESCRIBE |EXISTS "
    r"|SHOW (DATABASES( FORMAT|$)|TABLES|(FULL )?COLUMNS|CREATE (TABLE|VIEW))\b"
)
_FORMATS = re.compile(
    r"(TSV|TabSeparated|CSV|JSON|Pretty|RowBinary|CustomSeparated|LineAsString|Raw)\w*|NDJSON|TSKV"
    r"|Native|Arrow|ArrowStream|Parquet|ORC|Avro|MsgPack|Values|Vertical|Markdown|MD|XML"
    r"|SQLInsert|Null",
    re.ASCII | re.IGNORECASE,
)
_GENERATORS = {
    *("numbers", "numbers_mt", "zeros", "zeros_mt", "generateseries", "generate_series"),
    *("values", "sqlstandardvalues", "null", "view"),
}
# Functions that read a file, call another host, or tell of this one.
_OUTWARD_FUNCTION = re.compile(
    r"file|filesystem\w+|catboost\w+|ai\w+|dict[a-z]+\w*|joinget\w*|hascolumnintable"
    r"|getserver\w+|getmacro|getclienthttpheader|addressto\w+|showcertificate"
)

_PLAIN_SYSTEM_TABLES = {
    *("one", "numbers", "numbers_mt", "zeros", "functions", "table_functions", "formats"),
    *("keywords", "data_type_families", "aggregate_function_combinators", "time_zones"),
}
_OURS = "WHERE database = currentDatabase()"
# Catalogues that clients browse, cut down to the store's own database and to no paths.
_CATALOGUES = {
    "system.databases": "SELECT name, engine, uuid, comment FROM system.databases "
    "WHERE name = currentDatabase()",
    "system.tables": f"SELECT * EXCEPT (data_paths, metadata_path) FROM system.tables {_OURS}",
    "system.columns": f"SELECT * FROM system.columns {_OURS}",
    "system.parts": f"SELECT * EXCEPT path FROM system.parts {_OURS}",
    # Drivers send only the settings that this table calls writable.
    "system.settings": "SELECT * REPLACE (toUInt8(NOT match(name, "
    f"{format_str(CHOOSABLE_SETTINGS)})) AS readonly) FROM system.settings",
    **{
        f"information_schema.{table}": f"SELECT * FROM information_schema.{table} "
        f"WHERE {column} = currentDatabase()"
        for table, column in [
            ("schemata", "schema_name"),
            ("tables", "table_schema"),
            ("views", "table_schema"),
            ("columns", "table_schema"),
        ]
    },
}


@dataclass(frozen=True)
class Names:
    """What this engine has, in lower case, so that a function new to it is refused too."""

    table_functions: frozenset[str]
    functions: frozenset[str]
    other_databases: frozenset[str]


@dataclass(frozen=True)
class Checked:
    """A statement with its FORMAT and SETTINGS clauses taken out."""

    text: str
    output_format: str | None
    settings: dict[str, str]
    parameters: dict[str, str]


def check(printed: str, parameters: Mapping[str, str], names: Names) -> Checked:
    """`printed` comes from the engine's formatQuerySingleLine."""
    if not _READING.match(printed):
        raise refusal("only SELECT, DESCRIBE, EXPLAIN, EXISTS and SHOW TABLES are run")
    # A server may hold other people's databases too.
    printed = re.sub("^SHOW DATABASES", "SELECT name FROM system.databases", printed)
    tokens = [_with_identifier(token, parameters) for token in _tokens(printed)]
    tokens, output_format, settings = _without_clauses(tokens)
    words = [token.strip().strip("`").lower() for token in tokens]
    if words[0] == "show" and "where" in words:
        # Its condition would see every column of the catalogue behind it.
        raise refusal("SHOW takes LIKE but no WHERE; select from system.tables instead")
    _check_functions(words, names)
    used = {words[i + 1] for i, word in enumerate(words[:-1]) if word == "{"}
    return Checked(
        "".join(_within_the_store(tokens, words, names)),
        output_format,
        settings,
        {name: value for name, value in parameters.items() if name.lower() in used},
    )


def check_format(name: str) -> None:
    """The formats left out read a schema or template from a file, or ask a registry for one."""
    if not _FORMATS.fullmatch(name):
        raise refusal(f"{name[:80]!r} is not one of the output formats offered")


def _tokens(text: str) -> list[str]:
    """Each keeps the space before it."""
    tokens, position, end = [], 0, len(text.rstrip(" "))
    while position < end:
        if not (match := _TOKEN.match(text, position)):
            raise refusal(f"it cannot be checked from {text[position : position + 30]!r} on")
        tokens.append(match[0])
        position = match.end()
    return tokens


def _with_identifier(token: str, parameters: Mapping[str, str]) -> str:
    """A name given as a parameter is filled in here, where it is checked like any other."""
    if not (match := re.fullmatch(r"( *)\{(\w+):Identifier\}", token)):
        return token
    if match[2] not in parameters:
        raise QueryError(f"the parameter {match[2]} has no value", BAD_ARGUMENTS)
    name = parameters[match[2]].replace("\\", "\\\\").replace("`", "\\`")
    return f"{match[1]}`{name}`"


def _without_clauses(tokens: list[str]) -> tuple[list[str], str | None, dict[str, str]]:
    bare = [token.strip() for token in tokens] + [""] * 4
    kept: list[str] = []
    output_format, settings, depth, i = None, {}, 0, 0
    while i < len(tokens):
        depth += (bare[i] == "(") - (bare[i] == ")")
        if bare[i : i + 2] == ["INTO", "OUTFILE"]:
            raise refusal("INTO OUTFILE writes a file")
        if bare[i] == "FORMAT" and not depth and bare[i + 1] and bare[i + 2] in ("", "SETTINGS"):
            output_format, i = bare[i + 1].strip("`"), i + 2
        elif bare[i] == "SETTINGS" and bare[i + 2] == "=":
            if depth:
                raise refusal("SETTINGS belongs at the end of the whole query")
            while bare[i] in ("SETTINGS", ",") and bare[i + 2] == "=":
                # A number can be several tokens, with no space between them.
                end = i + 4
                while end < len(tokens) and tokens[end][0] not in " ,":
                    end += 1
                settings[bare[i + 1].strip("`")] = _unquoted("".join(bare[i + 3 : end]))
                i = end
        else:
            kept.append(tokens[i])
            i += 1
    return kept, output_format, settings


def _unquoted(literal: str) -> str:
    if not literal.startswith("'"):
        return literal
    controls = {"n": "\n", "t": "\t", "r": "\r", "0": "\0", "b": "\b", "f": "\f"}
    return re.sub(r"\\(.)", lambda match: controls.get(match[1], match[1]), literal[1:-1])


def _check_functions(words: list[str], names: Names) -> None:
    for word, after, argument in zip(words, [*words[1:], ""], [*words[2:], "", ""], strict=False):
        # With no brackets too, because APPLY and arrayMap take a function by its name.
        if word in names.functions and _OUTWARD_FUNCTION.fullmatch(word):
            raise refusal(f"the function {word} reaches outside the store")
        if after == "(" and word in names.table_functions and word not in _GENERATORS:
            # The text function of this name takes a pattern, which no data format is called.
            if word == "format" and argument.startswith("'") and "{" in argument:
                continue
            raise refusal(f"the table function {word} reaches outside the store")


def _within_the_store(tokens: list[str], words: list[str], names: Names) -> list[str]:
    """The tokens, with each catalogue replaced by the part of it that may be seen."""
    tokens, words = list(tokens), [*words, "", "", ""]
    for i, word in enumerate(words[:-3]):
        is_qualifier = words[i + 1] == "." and word in names.other_databases
        if not is_qualifier:
            is_listed = words[0] == "show" and words[i - 1] in ("from", "in")
            # One quoted name with a dot in it can be read as a database and a table.
            if (is_listed or "." in word) and word.partition(".")[0] in names.other_databases:
                raise refusal(f"{word} is not part of the store")
            continue
        table = f"{word}.{words[i + 2]}"
        if table in _CATALOGUES:
            needs_alias = words[i - 1] in ("from", "join", ",") and words[i + 3] != "as"
            alias = f" AS {tokens[i + 2]}" if needs_alias else ""
            tokens[i : i + 3] = [f" ({_CATALOGUES[table]}){alias}", "", ""]
        elif not (word == "system" and words[i + 2] in _PLAIN_SYSTEM_TABLES):
            raise refusal(f"{table} is not part of the store")
    return tokens
