"""Resuming under other settings or on more data, an example at a time. test_long_runs.py combines them."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support.plans import MadeUp

import streambatch as sb

SPLITTING = [{"cut": True}, {"oversize": "split"}]


def loader(source, size=8, state=None, **options):
    one = sb.DataLoader(sb.BatchStream(source, size, **options))
    if state:
        one.load_state_dict(json.loads(json.dumps(state)))
    return one


def tokens(batches):
    """The id and position of every token. A made-up record's tokens are their own positions."""
    found = Counter()
    for batch in batches:
        ids = np.repeat(batch.record_ids.numpy(), batch.lengths["a"].numpy())
        found.update(zip(ids.tolist(), batch["a"][batch.mask("a")].tolist(), strict=True))
    return found


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"lanes": 2}, {"steps": 22}], ids=str)
@pytest.mark.parametrize("how", SPLITTING, ids=str)
def test_full_rows_of_one_record_each_move_to_more_ranks(how, options):
    source, size = sb.Records(MadeUp([np.full(20, 16)], 10)), sb.Pack(8, **how)
    one = loader(source, size, **options)
    seen = list(islice(one, 3))
    after = [list(loader(source, size, one.state_dict(), rank=rank, world_size=2, **options)) for rank in range(2)]
    assert [len(batches) for batches in after] == [19, 19]
    found = tokens([*seen, *after[0], *after[1]])
    assert len(found) == 320 and set(found.values()) == {1}
