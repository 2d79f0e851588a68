import threading

import pytest

from flopledger.core.overlap import overlapped


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_results_are_those_of_map(count):
    assert list(overlapped(str, range(count))) == list(map(str, range(count)))


def test_the_next_item_is_made_during_the_work_and_in_the_callers_thread():
    is_made, makers = threading.Event(), set()

    def items():
        yield 0
        makers.add(threading.current_thread())
        is_made.set()
        yield 1

    assert list(overlapped(lambda _: is_made.wait(10), items())) == [True, True]
    assert makers == {threading.current_thread()}


def test_an_error_comes_after_the_results_before_it():
    results = overlapped(lambda n: 6 // n, [3, 0, 1])
    assert next(results) == 2
    with pytest.raises(ZeroDivisionError):
        next(results)
