"""What several kernels do to a row of floats in their scratch memory, whose last vector is filled with zeros."""

from .jit.floats import larger_magnitude, reciprocal
from .jit.instructions import float_function, multiply_add
from .jit.vectors import F32, Pointer, Value, Variable, vectors_of, zeros


def absmax(row: Pointer, count: Value) -> Value:
    """The largest magnitude, or NaN if there is one."""
    largest = Variable(zeros(F32))
    for k in vectors_of(count):
        largest.value = larger_magnitude(largest.value, row.load(k))
    return largest.value.reduce(larger_magnitude)


def divide(row: Pointer, count: Value, divisor: Value) -> None:
    """This is a true division. A reciprocal would round twice, and change some codes."""
    for k in vectors_of(count):
        row[k] = row.load(k) / divisor


def rms_norm(row: Pointer, count: Value, weight: Pointer, eps: Value) -> None:
    squares = Variable(zeros(F32))
    for k in vectors_of(count):
        squares.value = multiply_add(row.load(k), row.load(k), squares.value)
    inverse = reciprocal(float_function("sqrt", squares.value.sum() / count.to(F32) + eps))
    for k in vectors_of(count):
        row[k] = row.load(k) * inverse * weight.load(k)
