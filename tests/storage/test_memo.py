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
