"""The first seeds of the property test in draws.py."""

import pytest
from draws import check_draw
from support import SIMULATED, long_if_simulated


@pytest.mark.parametrize("seed", [*range(5), *map(long_if_simulated, range(5, 60))])
def test_a_random_call(device, seed):
    check_draw(seed, device, small=device == "mps" and SIMULATED)


@pytest.mark.parametrize("seed", [*range(3), *map(long_if_simulated, range(3, 40))])
def test_a_random_call_with_gradients(device, seed):
    check_draw(seed, device, small=device == "mps" and SIMULATED, gradients=True)
