import threading

import pytest

from handhold.backends import TwoThreads


def test_results_keep_their_order():
    assert TwoThreads().map(abs, range(-50, 0)) == list(range(50, 0, -1))


@pytest.mark.parametrize("caller_fails", [True, False])
def test_a_failure_ends_the_work_of_both_threads_before_it_is_raised(caller_fails):
    caller, both, finished = threading.current_thread(), threading.Barrier(2, timeout=10), []

    def work(item):
        both.wait()
        if (threading.current_thread() is caller) == caller_fails:
            raise ZeroDivisionError
        threading.Event().wait(0.3)
        finished.append(item)

    with pytest.raises(ZeroDivisionError):
        TwoThreads().map(work, range(10))
    assert len(finished) == 1 and not both.broken
