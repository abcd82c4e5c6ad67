"""A case for each public op, and for each mode that has code of its own. tests/ops derives every check from them."""

from tests.cases import (
    activation,
    attention,
    conv,
    dropout,
    elementwise,
    linear_loss,
    loss,
    matrix,
    pointwise_loss,
    reduce,
    rows,
)

CASES = [
    *activation.CASES,
    *dropout.CASES,
    *elementwise.CASES,
    *reduce.CASES,
    *rows.CASES,
    *matrix.CASES,
    *conv.CASES,
    *attention.CASES,
    *loss.CASES,
    *linear_loss.CASES,
    *pointwise_loss.CASES,
]
