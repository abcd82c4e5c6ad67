"""One case for each public op. tests/ops/test_cases.py derives every check from them."""

from tests.cases import attention, elementwise, loss, matrix, rows

CASES = [*elementwise.CASES, *rows.CASES, *matrix.CASES, *attention.CASES, *loss.CASES]
