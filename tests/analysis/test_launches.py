import numpy as np
import polars as pl
import pytest

from flopledger.analytics.stragglers.lanes import lanes_of
from flopledger.analytics.stragglers.launches import split_launches
from flopledger.core.facts import COLLECTIVES
from flopledger.core.frames import with_epoch_us


@pytest.mark.parametrize("seed", range(3))
def test_a_chain_of_pairs_is_one_launch_whatever_its_names(seed):
    """Each pair runs after the one before, so only their shared processes join them."""
    names = np.random.default_rng(seed).permutation(200).tolist()
    chains = [range(100), range(101, 150)]
    rows = [
        {"comm": f"c{names[link]}", "host": f"n{proc // 8}", "pid": names[proc]}
        | {"comm_rank": proc - link, "comm_size": 2, "op": "Send", "seq": 0, "time": link * 1000}
        for chain in chains
        for link in chain
        for proc in (link, link + 1)
    ]
    launches = split_launches(with_epoch_us(COLLECTIVES.from_rows(rows)))
    assert [one.ranks for one in launches] == [101, 50]
    (whole,) = split_launches(launches[0].collectives.drop("process"))
    plain = whole.collectives.with_columns(process=pl.format("{} pid {}", "host", "pid"))
    assert whole.lanes.table.equals(lanes_of(plain).table)


def test_no_records_make_no_launch():
    assert split_launches(with_epoch_us(COLLECTIVES.empty())) == []
