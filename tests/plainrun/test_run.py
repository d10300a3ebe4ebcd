"""The loop: its clock, and the ways to end it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import new_run


def events(strides, *args, **kwargs):
    run, owed = new_run("tiny_envs:Counter"), []
    for stride in strides:
        run.previous_step, run.step = run.step, run.step + stride
        owed += run.due(*args, **kwargs)
    return owed


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize(("every", "count"), [(10, 501), (501, 10), (0, 0)])
def test_no_event_is_skipped_with_several_copies(copies, every, count):
    assert events([copies] * (5010 // copies), every) == list(range(count))


@given(st.lists(st.integers(1, 30), max_size=20), st.integers(1, 20), st.integers(0, 50), st.integers(1, 3))
def test_events_are_the_same_whatever_the_strides(strides, every, after, times):
    rounds = len(range(after + every, sum(strides) + 1, every))
    assert events(strides, every, after=after, times=times) == list(range(rounds * times))
