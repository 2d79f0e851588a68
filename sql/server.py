"""The oldest ClickHouse server that will do, and the settings that it must not choose."""

from clickhouse_connect.driver.client import Client

from flopledger.core.errors import StoreError

LEAST_VERSION = "26.3"
"""26.1 cannot parse the views."""

_OVERFLOWS = (
    "read",
    "result",
    "timeout",
    "group_by",
    "sort",
    "set",
    "join",
    "distinct",
    "transfer",
)
SETTINGS = {
    "max_memory_usage": 8 * 2**30,
    # A write is acknowledged only when the shards have it, not while it waits to be sent to them.
    "distributed_foreground_insert": 1,
    # Nor while it waits in a server's memory. Writes are grouped before they are sent.
    "async_insert": 0,
    # Rows that were deleted and imported again are no repeat. The second replaces the first.
    "insert_deduplicate": 0,
    "deduplicate_insert": "disable",
    # Views filter one sharded table by another.
    "distributed_product_mode": "global",
    # A partial or old answer would be analysed as if it were the whole.
    **{f"{limit}_overflow_mode": "throw" for limit in _OVERFLOWS},
    "skip_unavailable_shards": 0,
    "use_query_cache": 0,
}


def refuse_older(client: Client, store_name: str) -> None:
    if not client.min_version(LEAST_VERSION):
        raise StoreError(
            f"the store {store_name} is on ClickHouse {client.server_version}, "
            f"and flopledger needs {LEAST_VERSION} or later"
        )
