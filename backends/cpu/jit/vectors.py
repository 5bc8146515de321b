"""The language of the kernels: scalars, vectors, pointers and control flow that emit LLVM IR as Python runs them.

A kernel is a Python function that runs once, when it is compiled. Python's own `if` and `for` therefore choose and
unroll code, while `when` and `loop` become branches and loops of the kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

from .targets import Target

Element = Any
"""One of the scalar types below."""
BOOL, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()

_emitting: ContextVar[tuple[Any, Target]] = ContextVar("emitting")


@contextmanager
def emitting(function: Any, target: Target) -> Iterator[None]:
    """Emit the body of a function that returns nothing. Its first block is kept for the stack's arrays."""
    first, body = (ir.IRBuilder(function.append_basic_block()) for _ in range(2))
    first.branch(body.block)
    token = _emitting.set((body, target))
    try:
        yield
        body.ret_void()
    finally:
        _emitting.reset(token)


def builder() -> Any:
    return _emitting.get()[0]


def target() -> Target:
    return _emitting.get()[1]


def bits(element: Element) -> int:
    return 32 if element == F32 else 16 if element == F16 else int(element.width)


def _type(element: Element, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def _arithmetic(integers: str, floats: str = "") -> Callable[["Value", "Operand"], "Value"]:
    def emit(self: "Value", other: "Operand") -> "Value":
        a, b = alike(self, other)
        return Value(getattr(builder(), floats if a.element == F32 else integers)(a.ir, b.ir))

    return emit


def _comparison(symbol: str) -> Callable[["Value", "Operand"], "Value"]:
    def emit(self: "Value", other: "Operand") -> "Value":
        a, b = alike(self, other)
        return Value((builder().fcmp_ordered if a.element == F32 else builder().icmp_signed)(symbol, a.ir, b.ir))

    return emit


class Value:
    """A scalar or a vector. Integers are signed and wrap around. Numbers and scalars broadcast, as in NumPy."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.lanes: int = getattr(value.type, "count", 0)
        """A scalar has 0."""
        self.element: Element = value.type.element if self.lanes else value.type

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __truediv__ = _arithmetic("sub", "fsub"), _arithmetic("", "fdiv")
    __floordiv__, __mod__ = _arithmetic("sdiv"), _arithmetic("srem")
    """These two are for operands that are not negative."""
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__, shift_in_zeros = _arithmetic("shl"), _arithmetic("ashr"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __neg__(self) -> "Value":
        return self * -1

    def __invert__(self) -> "Value":
        return Value(builder().not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is compiled: use `when` or `where`")

    def to(self, element: Element, signed: bool = True) -> "Value":
        """Convert an integer to any type, or a float to another float."""
        if element == self.element:
            return self
        wider = bits(element) > bits(self.element)
        if self.element in (F16, F32):
            cast = "fpext" if wider else "fptrunc"
        else:
            cast = "sitofp" if element == F32 else "trunc" if not wider else "sext" if signed else "zext"
        return Value(getattr(builder(), cast)(self.ir, _type(element, self.lanes)))

    def view(self, element: Element) -> "Value":
        """The same bits as elements of another type."""
        return Value(builder().bitcast(self.ir, _type(element, self.lanes * bits(self.element) // bits(element))))

    def shuffle(self, indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """The elements at `indices`, which count on into `other`."""
        mask = constant([*indices], I32)
        return Value(builder().shuffle_vector(self.ir, (self if other is None else other).ir, mask.ir))

    def broadcast(self, lanes: int) -> "Value":
        return self if lanes == self.lanes else vector([self]).shuffle([0] * lanes)

    def lane(self, index: "Operand") -> "Value":
        return Value(builder().extract_element(self.ir, as_value(index).ir))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combine all the lanes, by halves."""
        if self.lanes == 1:
            return self.lane(0)
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).reduce(combine)

    def sum(self) -> "Value":
        return self.reduce(lambda a, b: a + b)


Operand = Value | int | float


def constant(value: float | Sequence[float], element: Element, lanes: int = 0) -> Value:
    if not isinstance(value, Sequence):
        return constant([value] * lanes, element) if lanes else Value(element(value))
    return Value(_type(element, len(value))([element(each) for each in value]))


def zeros(element: Element) -> Value:
    """A vector with one zero for each of the target's lanes."""
    return constant(0, element, target().lanes)


def lane_indices() -> Value:
    return constant(range(target().lanes), I32)


def vector(scalars: Sequence[Value]) -> Value:
    result = _type(scalars[0].element, len(scalars))(None)
    for index, scalar in enumerate(scalars):
        result = builder().insert_element(result, scalar.ir, I32(index))
    return Value(result)


def as_value(value: Operand) -> Value:
    return value if isinstance(value, Value) else constant(value, F32 if isinstance(value, float) else I64)


def alike(*operands: Operand, lanes: int = 0) -> list[Value]:
    """Give the operands one type and one number of lanes."""
    values = [each for each in operands if isinstance(each, Value)] or [as_value(operands[0])]
    element, lanes = values[0].element, max(lanes, *(each.lanes for each in values))
    return [each.broadcast(lanes) if isinstance(each, Value) else constant(each, element, lanes) for each in operands]


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return Value(builder().select(condition.ir, *(each.ir for each in alike(a, b, lanes=condition.lanes))))


def minimum(a: Value, b: Operand) -> Value:
    """A NaN in `a` is kept, as it is by `maximum` and `clamp`."""
    return where(a > b, b, a)


def maximum(a: Value, b: Operand) -> Value:
    return where(a < b, b, a)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def call(name: str, result: Any, *arguments: "Value | Pointer") -> Value:
    """Call an LLVM intrinsic, or a function of the C library, whose result has the LLVM type `result`."""
    module, values = builder().module, [each.ir for each in arguments]
    kind = ir.FunctionType(result, [each.type for each in values])
    return Value(builder().call(module.globals.get(name) or ir.Function(module, kind, name), values))


def call_address(address: Value, *arguments: Operand) -> None:
    """Call a compiled function. Every one takes 64-bit integers and returns nothing."""
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    builder().call(builder().inttoptr(address.ir, kind.as_pointer()), [as_value(each).ir for each in arguments])


class Pointer:
    """The address of an element. Offsets count elements, and no access needs to be aligned."""

    def __init__(self, pointer: Any, element: Element) -> None:
        self.ir, self.element = builder().bitcast(pointer, element.as_pointer()), element

    @classmethod
    def at(cls, address: Value, element: Element) -> "Pointer":
        return cls(builder().inttoptr(address.ir, element.as_pointer()), element)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.ir, I64))

    def __add__(self, offset: Operand) -> "Pointer":
        return Pointer(builder().gep(self.ir, [as_value(offset).ir]), self.element)

    def __getitem__(self, offset: Operand) -> Value:
        return self.load(offset, 0)

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        """Store a scalar, or a whole vector."""
        stored = value.ir if isinstance(value, Value) else self.element(value)
        builder().store(stored, builder().bitcast((self + offset).ir, stored.type.as_pointer()), align=1)

    def load(self, offset: Operand = 0, lanes: int | None = None) -> Value:
        """Load a vector, by default with the target's number of lanes."""
        kind = _type(self.element, target().lanes if lanes is None else lanes)
        return Value(builder().load(builder().bitcast((self + offset).ir, kind.as_pointer()), align=1))

    def view(self, element: Element) -> "Pointer":
        return Pointer(self.ir, element)


def _allocate(kind: Any) -> Any:
    first = ir.IRBuilder()
    first.position_at_start(builder().function.entry_basic_block)
    return first.alloca(kind)


def stack_array(element: Element, count: int) -> Pointer:
    array = _allocate(ir.ArrayType(element, count))
    array.align = 64
    return Pointer(array, element)


class Variable:
    """A value that a loop or a branch changes. LLVM keeps it in a register."""

    def __init__(self, initial: Operand) -> None:
        self._slot = _allocate(as_value(initial).ir.type)
        self.value = as_value(initial)

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        builder().store(value.ir, self._slot)


def when(condition: Value) -> AbstractContextManager[None]:
    branch: AbstractContextManager[None] = builder().if_then(condition.ir)
    return branch


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, end = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ir, body, end)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(end)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """The kernel's `range`. It yields once, so the body of a `for` over it must not `break`."""
    index = Variable(start)
    with repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def vectors_of(count: Operand) -> Iterator[Value]:
    """Loop over the offsets of the vectors that cover `count` elements. The last may reach beyond them."""
    return loop(0, count, target().lanes)
