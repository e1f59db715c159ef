import pickle

import pytest

from weightferry.storage.memo import Memo


def test_it_keeps_the_latest_results_that_fit():
    memo, computed = Memo(10), []
    for key in "abacab":
        assert memo.get(key, lambda key=key: computed.append(key) or key * 2, size=4) == key * 2
    assert computed == list("abcb")
    assert pickle.loads(pickle.dumps(memo)).get("b", lambda: "anew") == "anew"


def test_a_failure_is_not_remembered():
    memo = Memo(1)
    with pytest.raises(ZeroDivisionError):
        memo.get("key", lambda: 1 / 0)
    assert memo.get("key", lambda: 7) == 7


def test_a_stale_result_is_replaced_once():
    memo = Memo(10)
    stale = memo.get("link", object)
    fresh = memo.replace("link", stale, object)
    assert fresh is not stale
    assert memo.replace("link", stale, object) is fresh
