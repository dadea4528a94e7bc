import math

import pytest
from scipy import stats

from gputop_llm.core.comparison import Entry, Figure, Result, differences, student_t_95


def test_students_t_is_scipys():
    for freedom in (*range(1, 60), 120, 1000, 10**6):
        assert student_t_95(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), abs=0.001), freedom


@pytest.mark.parametrize("repeats", [2, 3, 6, 31])
def test_the_noise_of_a_difference_is_welchs_interval(repeats):
    old, new = (Result({}, {"cell": Entry({"decode": Figure(v, v / 5, repeats)})}) for v in (100, 120))
    (difference,) = differences(old, new)
    expected = stats.t.ppf(0.975, 2 * repeats - 2) * 0.2 * math.sqrt(2 / repeats)
    assert difference.noise == pytest.approx(expected, rel=0.001)
