import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hemm_torch.compiler.levels.placement import LEFT_OUT, Inside, Job, place

TOP = 6


@st.composite
def graphs(draw):
    jobs = []
    for position in range(draw(st.integers(1, 8))):
        sources = (
            position - 1 if position else None,
            *draw(st.lists(st.sampled_from([None, *range(position)]), max_size=1)),
        )
        needs = tuple(draw(st.integers(0, 4)) for _ in sources)
        seconds = draw(st.integers(1, 9)) * np.arange(1.0, TOP - max(needs) + 2)
        jobs.append(Job(sources, needs, seconds, draw(st.integers(1, 2)), draw(st.sampled_from([3, 40, 90, math.inf]))))
    return jobs


def as_low_as_possible(jobs, bootstrapped):
    wanted, levels = [0] * len(jobs), [0] * len(jobs)
    for position, job in reversed(list(enumerate(jobs))):
        levels[position] = job.entry_level if bootstrapped[position] else wanted[position]
        for source, need in zip(job.sources, job.needs, strict=True):
            if source is not None:
                wanted[source] = max(wanted[source], levels[position] + need)
    return levels


def seconds_of(jobs, bootstrapped):
    parts = zip(jobs, as_low_as_possible(jobs, bootstrapped), bootstrapped, strict=True)
    return sum(
        (job.seconds[level] if level < len(job.seconds) else math.inf) + (job.bootstrap_seconds if chosen else 0)
        for job, level, chosen in parts
    )


@settings(max_examples=150)
@given(graphs())
def test_the_placement_is_the_fastest_of_all(jobs):
    least = min(seconds_of(jobs, choice) for choice in itertools.product([False, True], repeat=len(jobs)))
    if (placement := place(jobs, TOP)) is None:
        assert least == math.inf
    else:
        assert placement.seconds == least == seconds_of(jobs, placement.bootstrapped)
        assert placement.levels == as_low_as_possible(jobs, placement.bootstrapped)


@given(st.integers(1, 40), st.integers(1, 3))
def test_a_layer_runs_inside_its_bootstrap_only_where_that_is_faster(seconds_inside, entry):
    def job(source, need, seconds, inside=None):
        return Job((source,), (need,), np.full(TOP - need + 1, seconds), 1, 10.0, inside=inside)

    # The layer and the sum after it lie between two steps that are too deep to do without a bootstrap.
    jobs = [job(None, 3, 1), job(0, 1, 9), job(1, 0, 1, Inside((0,), (entry,), seconds_inside)), job(2, TOP, 1)]
    placement = place(jobs, TOP)
    assert placement.seconds == 2 + min(seconds_inside, 20)
    if seconds_inside < 20:
        assert (placement.inside, placement.levels[:2]) == ([False, False, True, False], [entry, LEFT_OUT])
    elif seconds_inside > 20:
        assert not any(placement.inside)
