import numpy as np
import polars as pl
import pytest

from flopledger.analytics.buckets import Buckets, coded, order_by


@pytest.mark.parametrize("rows", [0, 1, 500])
@pytest.mark.parametrize("spread", [1, 30, 1000, 2**27, 2**61])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_buckets_agree_with_polars(rows, spread, is_sorted):
    chance = np.random.default_rng(0)
    a, b, c = chance.integers(-3, 4, (3, rows)) * spread
    if is_sorted:
        a, b = a[np.lexsort((b, a))], b[np.lexsort((b, a))]
    flag, value = chance.random(rows) < 0.5, chance.integers(-9, 9, rows)
    frame = pl.DataFrame({"a": a, "flag": flag, "b": b, "c": c, "value": value}).with_row_index()
    order = frame.sort("a", "flag", "b", "c", maintain_order=True)["index"]
    assert order_by(a, flag, b, c).tolist() == order.to_list()

    assert order_by(a, b).tolist() == np.lexsort((b, a)).tolist()

    buckets, own = Buckets(a, b), pl.col("value")
    pairs = [
        (buckets.firsts, pl.col("index").min()),
        (buckets.sizes, pl.len()),
        (buckets.highest(value), own.max()),
        (buckets.lowest(value), own.min()),
        (buckets.highest(value / 2), own.max() / 2),
        (buckets.lowest(flag), pl.col("flag").all()),
        (buckets.total(flag), pl.col("flag").sum()),
        (buckets.distinct(c, flag), pl.col("c").filter("flag").n_unique()),
    ]
    for found, plain in pairs:
        assert found.tolist() == frame.group_by("a", "b").agg(x=plain).sort("a", "b")["x"].to_list()


@pytest.mark.parametrize("repeats", [1, 9])
def test_names_are_numbered_in_their_order(repeats):
    names, codes = coded(pl.Series(np.repeat(["b", "", "é", "a", "b"], repeats)))
    assert names.to_list() == ["", "a", "b", "é"]
    assert codes.tolist() == np.repeat([2, 0, 3, 1, 2], repeats).tolist()
