import pytest

from tests.release.scaling import USUAL, growth


@pytest.mark.slow
@pytest.mark.parametrize("case", USUAL)
def test_ten_times_the_input_is_nowhere_near_a_hundred_times_the_cost(case):
    """Twice the proportion allows for a machine's noise, and for lists that grow in steps."""
    assert max(growth(case)) < 20
