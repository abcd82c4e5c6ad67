"""Arrays from other libraries."""

import numpy
import pytest
import torch

from fastops import functional as F
from tests.patching.comparison import assert_same


def test_arrays_pass_through_dlpack_without_a_copy(device):
    library = pytest.importorskip("cupy") if device == "cuda" else numpy
    values = numpy.linspace(-3, 3, 48, dtype=numpy.float32).reshape(4, 12)
    array = library.asarray(values)[:, 1::2]
    x = torch.from_dlpack(array)
    y = F.softmax(x, -1)
    result = library.from_dlpack(y)
    assert_same(torch.tensor(result.tolist()), torch.from_numpy(values[:, 1::2]).softmax(-1))
    assert torch.from_dlpack(result).data_ptr() == y.data_ptr()
    expected = values[:, 1::2].clip(0).tolist()
    F.relu(x, inplace=True)
    assert array.tolist() == expected
