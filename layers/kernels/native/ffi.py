"""The handler through which XLA runs a launch on its own threads. Offsets are those of `xla/ffi/api/c_api.h`."""

import functools
import itertools
import math
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from . import compiler
from .builder import Function, current, define
from .cpu import CACHE_LINE
from .language import (
    Index,
    Value,
    Variable,
    address_of,
    as_value,
    call,
    ceil_div,
    constant,
    emit,
    loop,
    maximum,
    minimum,
    on_stack,
    subroutine,
    when,
)
from .launch import Launch
from .threads import SPACING, Counter, wait_until

KNOWN_VERSIONS = {(0, minor) for minor in range(3, 7)}

# In XLA_FFI_CallFrame. Arguments, results and attributes are lists with a count and a table of pointers.
_EXTENSION, _API, _CONTEXT, _ARGUMENTS, _RESULTS, _ATTRIBUTES = 8, 16, 24, 40, 80, 160
_COUNT, _TABLE = 16, 32
_BUFFER_DATA, _ARRAY_SIZE, _ARRAY_DATA, _METADATA, _MAJOR, _MINOR = 24, 8, 16, 24, 24, 28
_CREATE_ERROR, _DESTROY_ERROR, _SCHEDULE, _THREAD_COUNT = 48, 64, 136, 144  # in XLA_FFI_Api
_RESOURCE_EXHAUSTED = 8
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14

# A job is on the heap, since a helper may start after the call has ended. Its team's counters follow these fields.
_USERS, _ENTERED, _LEFT, _KERNEL, _ADDRESSES, _SIZES, _TEAM_SIZE = range(0, 56, 8)
_CLOSED = 2**32  # added to _ENTERED, to turn late helpers away


@functools.cache
def version() -> tuple[int, ...]:
    header = (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def custom_call(launch: Launch, ctx: Any, *operands: Any) -> Any:
    """Lowers a launch. Its scratch is one more result, so that XLA counts it, and reuses it for other layers."""
    sizes = [ceil_div(_bytes(array), SPACING) * SPACING for array in launch.scratch]
    results = [*ctx.avals_out, jax.core.ShapedArray((sum(sizes) + SPACING,), np.dtype(np.uint8))]
    attributes = {  # XLA sorts them by name
        "offsets": [0, *itertools.accumulate(sizes)],
        "result_bytes": [_bytes(result) for result in results],
        "sizes": launch.sizes,
        "threads": [launch.threads],
    }
    lowering = jax.ffi.ffi_lowering(_registered(launch.function))
    arrays = {name: np.array(numbers, np.int64) for name, numbers in attributes.items()}
    return lowering(ctx.replace(avals_out=results), *operands, **arrays)[:-1]


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


@functools.cache
def _registered(kernel: Function) -> str:
    function = handler(kernel, "madvise" in compiler.system_functions())
    jax.ffi.register_ffi_target(function.name, jax.ffi.pycapsule(compiler.address(function)), platform="cpu")
    return function.name


def handler(kernel: Function, has_huge_pages: bool) -> Function:
    serve = _serve_with_huge_pages if has_huge_pages else _serve
    return define(
        kernel.cpu, np.dtype(np.float32), ["ptr"], lambda names: serve(Value("ptr", *names), address_of(kernel))
    )


def _at(base: Value, offset: Index) -> Value:
    return emit("ptr", f"getelementptr i8, {base}, {as_value(offset)}")


def _read(base: Value, offset: Index, type: str = "ptr") -> Value:
    return emit(type, f"load {type}, {_at(base, offset)}")


def _write(base: Value, offset: Index, value: Index) -> None:
    emit("void", f"store {as_value(value)}, {_at(base, offset)}")


def _aligned(address: Value, multiple: int) -> Value:
    return _at(address, (0 - address.cast("ptrtoint", "i64")) & (multiple - 1))


def _exists(address: Value) -> Value:
    return address.cast("ptrtoint", "i64") != 0


def _buffer(frame: Value, kind: int, index: Index) -> Value:
    return _read(_read(_read(frame, kind + _TABLE), 8 * index), _BUFFER_DATA)


def _attribute(frame: Value, index: int, field: int = _ARRAY_DATA, type: str = "ptr") -> Value:
    return _read(_read(_read(frame, _ATTRIBUTES), 8 * index), field, type)


def _ask(frame: Value, function: int, *fields: Index, result: str = "ptr") -> Value:
    """Calls a function of XLA's. Each takes a struct that starts with its size and a null pointer."""
    request = on_stack(f"[{2 + len(fields)} x i64]")
    for index, field in enumerate([16 + 8 * len(fields), 0, *fields]):
        _write(request, 8 * index, field)
    return call(_read(_read(frame, _API), function), result, request)


def _ask_pool(frame: Value, function: int, *fields: Index) -> Value:
    """Gives whether it failed, as it does where XLA has no pool of threads."""
    error = _ask(frame, function, _read(frame, _CONTEXT), *fields)
    with when(_exists(error)):
        _ask(frame, _DESTROY_ERROR, error, result="void")
    return _exists(error)


def _out_of_memory(frame: Value) -> Value:
    text = "fnet: out of memory"
    message = on_stack(f"[{len(text) + 1} x i8]")
    emit("void", f'store [{len(text) + 1} x i8] c"{text}\\00", {message}')
    return _ask(frame, _CREATE_ERROR, message, _RESOURCE_EXHAUSTED)


def _work(job: Value, member: Index) -> None:
    team = _at(job, SPACING), _read(job, _TEAM_SIZE, "i64"), member
    call(_read(job, _KERNEL), "void", _read(job, _ADDRESSES), _read(job, _SIZES), *team)


def _release(job: Value) -> None:
    with when(Counter(_at(job, _USERS)).add(-1) == 1):
        call("free", "void", job)


def _help(names: list[str]) -> None:
    job = Value("ptr", *names)
    member = Counter(_at(job, _ENTERED)).add(1) + 1
    with when(member < _CLOSED):
        _work(job, member)
        Counter(_at(job, _LEFT)).add(1)
    _release(job)


def _lead(frame: Value, job: Value, threads: Value) -> None:
    """Returns once no helper can touch XLA's buffers."""
    helper = address_of(define(current().cpu, current().real, ["ptr"], _help))
    _write(job, _USERS, threads)
    for _ in loop(threads - 1):
        with when(_ask_pool(frame, _SCHEDULE, helper, job)):
            _release(job)
    _work(job, 0)
    wait_until(Counter(_at(job, _LEFT)), Counter(_at(job, _ENTERED)).add(_CLOSED))
    _release(job)


def _execute(frame: Value, kernel: Value) -> Value:
    wanted, pool, error = _read(_attribute(frame, 3), 0, "i64"), Variable(1), Variable(constant(0, "ptr"))
    with when(wanted > 1):
        _ask_pool(frame, _THREAD_COUNT, pool.address)
    threads = maximum(minimum(wanted, pool.value), 1)
    inputs, outputs = _read(frame, _ARGUMENTS + _COUNT, "i64"), _read(frame, _RESULTS + _COUNT, "i64") - 1
    pieces, header = _attribute(frame, 0, _ARRAY_SIZE, "i64"), (2 + threads) * SPACING
    job = call("calloc", "ptr", 1, header + 8 * (inputs + outputs + pieces))
    with when(~_exists(job)):
        error.value = _out_of_memory(frame)
    with when(_exists(job)):
        addresses, scratch = _at(job, header), _aligned(_buffer(frame, _RESULTS, outputs), CACHE_LINE)
        for index in loop(inputs):
            _write(addresses, 8 * index, _buffer(frame, _ARGUMENTS, index))
        for index in loop(outputs):
            _write(addresses, 8 * (inputs + index), _buffer(frame, _RESULTS, index))
        for index in loop(pieces):
            offset = _read(_attribute(frame, 0), 8 * index, "i64")
            _write(addresses, 8 * (inputs + outputs + index), _at(scratch, offset))
        fields = {_KERNEL: kernel, _ADDRESSES: addresses, _SIZES: _attribute(frame, 2), _TEAM_SIZE: threads}
        for field, value in fields.items():
            _write(job, field, value)
        _lead(frame, job, threads)
    return error.value


@subroutine
def _serve(frame: Value, kernel: Value) -> Value:
    """A call with an extension is XLA asking which version the handler was written for."""
    extension, error = _read(frame, _EXTENSION), Variable(constant(0, "ptr"))
    with when(_exists(extension)):
        for field, number in zip((_MAJOR, _MINOR), version()):
            _write(_read(extension, _METADATA), field, constant(number, "i32"))
    with when(~_exists(extension)):
        error.value = _execute(frame, kernel)
    return error.value


@subroutine
def _serve_with_huge_pages(frame: Value, kernel: Value) -> Value:
    """On Linux, fresh memory is ten times cheaper to touch in huge pages."""
    with when(~_exists(_read(frame, _EXTENSION))):
        for index in loop(_read(frame, _RESULTS + _COUNT, "i64")):
            size = _read(_attribute(frame, 1), 8 * index, "i64")
            with when(size >= _HUGE_PAGE):
                start = _buffer(frame, _RESULTS, index).cast("ptrtoint", "i64")
                pages = (start & -_HUGE_PAGE).cast("inttoptr", "ptr"), size + (start & (_HUGE_PAGE - 1))
                call("madvise", "i32", *pages, constant(_MADV_HUGEPAGE, "i32"))
    return _serve(frame, kernel)
