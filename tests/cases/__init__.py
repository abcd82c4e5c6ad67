"""A case for each public op, and for each mode that has code of its own. tests/ops derives every check from them."""

from tests.cases import (
    activation,
    attention,
    batch_norm,
    conv,
    dropout,
    elementwise,
    linear_loss,
    loss,
    matrix,
    narrow_mlp,
    pointwise_loss,
    pool,
    reduce,
    render,
    rows,
    sparse,
)

CASES = [
    *activation.CASES,
    *dropout.CASES,
    *elementwise.CASES,
    *reduce.CASES,
    *rows.CASES,
    *batch_norm.CASES,
    *pool.CASES,
    *matrix.CASES,
    *conv.CASES,
    *attention.CASES,
    *loss.CASES,
    *linear_loss.CASES,
    *pointwise_loss.CASES,
    *narrow_mlp.CASES,
    *render.CASES,
    *sparse.CASES,
]
