import math

import numpy as np
import pytest

from diffpost import CTNoise
from diffpost.errors import SettingError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("sigma", value) for value in (0, -1, math.nan, math.inf, 1e30, 1e-30, "30", None)),
        *(("spectrum", value) for value in ((), (1.0,) * 45, (0.0,) * 46, (-1.0,) * 46, (math.inf,) * 46, 1.0)),
        *(("profile", value) for value in ((), (1.0, 0.0), (1.0, math.nan), (-1.0,), ((1.0,),), ("1",))),
        ("unevenness", 3),
        ("streaks", math.nan),
        ("slice_correlation", -0.1),
        ("slice_correlation", 1),
    ],
)
def test_invalid_parameter_is_rejected_by_name(name, value):
    with pytest.raises(SettingError, match=name):
        CTNoise(**{"sigma": 30, name: value})


def test_sequences_are_converted_to_tuples():
    assert CTNoise(30, np.ones(46), profile=[1, 2]) == CTNoise(30, (1.0,) * 46, profile=(1.0, 2.0))
