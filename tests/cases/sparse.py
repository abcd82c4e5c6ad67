import torch

from fastops import functional as F
from tests.cases.offsets import Offsets
from tests.cases.spec import INDEX_DTYPES, Case, Indices, Random, Sample


class Product(Sample):
    """Passes its first three tensors as one argument."""

    def make(self, dtype, device):
        tensors, call = super().make(dtype, device)
        return tensors, lambda op, *tensors: call(lambda *parts: op(parts[:3], parts[3]), *tensors)


def reference(matrix, dense):
    offsets, columns, values = matrix
    rows = torch.repeat_interleave(offsets.diff().long())
    full = values.new_zeros(len(offsets) - 1, len(dense), dtype=torch.float64)
    return full.index_put((rows, columns.long()), values.double(), accumulate=True).to(values.dtype) @ dense


def sample(lengths, cols, width, index=torch.int64):
    entries = sum(lengths)
    columns = Indices(entries, limit=max(cols, 1), dtype=index)
    return Product(Offsets(*lengths, dtype=index), columns, Random(entries), Random(cols, width))


def draw_sample(draw):
    rows, cols, width = draw.product_sizes(most=600)
    entries = draw.size(1, min(4 * draw.elements // width, rows * cols))
    return sample(draw.spans(rows, entries), cols, width, draw.choice(INDEX_DTYPES))


def malformed(offsets=None, columns=None, values=None, dense=None):
    return Product(offsets or Offsets(1, 2), columns or Indices(3, limit=4), values or Random(3), dense or Random(4, 2))


CASES = [
    Case(
        F.sparse_mm,
        reference,
        small=sample([2, 0, 3], 4, 2),
        samples=[
            sample([3, 0, 17, 8, 1, 0], 40, 32),
            sample([0, 256, 257, 0, 511, 3, 700, 300, 250, 0], 300, 8, torch.int32),  # long rows, and two sorted runs
            sample([90] * 9, 2, 5),  # long columns
            sample([5, 9, 2], 20_000, 3, torch.int32),  # three passes of the sort
            sample([4, 7], 9, 264),
            sample([300] * 4, 1, 24),  # no pass of the sort
            sample([3] * 50, 40, 1),
        ],
        empty=[sample([], 4, 8), sample([0, 0], 4, 8), sample([2, 1], 4, 0), sample([0, 0], 0, 8)],
        bad=[
            (Sample(Random(3, 4), Random(4, 2)), TypeError, "matrix is in layout torch.strided"),
            (malformed(dense=Random(4)), ValueError, r"dense is \(4,\)"),
            (malformed(values=Random(3, 1)), ValueError, r"values is \(3, 1\)"),
            (malformed(values=Random(3, dtype=torch.float64)), TypeError, "dtype of values"),
            (malformed(columns=Indices(2, limit=4)), ValueError, r"col_indices is \(2,\)"),
            (malformed(columns=Random(3)), TypeError, "int64 or int32"),
            (malformed(offsets=Offsets()), ValueError, "at least one span"),
        ],
        draw=draw_sample,
        large=(
            sample([200_000 // rank for rank in range(1, 3000)], 5000, 128),
            sample([16] * 2000, 30_000, 100, torch.int32),
        ),
    )
]
