import numpy as np
import pytest

from jaxrt.graph import TensorType
from jaxrt.quantization.scales import activation_table, grid, steps_by_table, steps_on_grid

UINT8, INT8, INT16 = TensorType.UINT8, TensorType.INT8, TensorType.INT16


@pytest.mark.parametrize(
    ("bounds", "scale", "zero_point", "ends"),
    [  # as ONE 1.29 gives them
        ((-1, 1), 0.00784313772, 128, (-1.00392163, 0.996078432)),
        ((-1, 3), 0.0156862754, 64, (-1.00392163, 2.99607849)),
        ((-4, -1), 0.0156862754, 255, (-4, 0)),
        ((-1e-4, 1e-4), 9.99999975e-06, 10, (-9.99999975e-05, 0.00245000003)),
    ],
)
def test_uint8_grid(bounds, scale, zero_point, ends):
    table = grid(*np.float32(bounds), UINT8)
    assert table.zero_point == (zero_point,)
    assert [*table.scale, *table.min, *table.max] == np.float32([scale, *ends]).tolist()


def test_int16_grid_is_symmetric_and_never_zero():
    assert grid([-3, 0], [2, 0], INT16).scale == tuple(np.float32([9.15555283e-05, 1e-8]).tolist())


def test_ties_go_away_from_zero():
    values = np.float32([-2.5, -0.5, 0.5, 1.5, 2.5, 127])
    assert steps_on_grid(values, grid(-127, 127, INT8), INT8).tolist() == [-3, -1, 1, 2, 3, 127]


@pytest.mark.parametrize(("type", "ends"), [(UINT8, [0, 255]), (INT8, [-128, 127]), (INT16, [-32767, 32767])])
def test_infinities_saturate(type, ends):
    assert (
        steps_by_table(np.float32([-np.inf, np.inf]), activation_table((-1, 1), type), type).tolist() == ends
    )
