"""Running a kernel outside XLA: between guard pages, or on an emulated AArch64."""

import contextlib
import ctypes
import itertools
import mmap
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import jax
import numpy as np
from jax.interpreters import mlir

from fnet.layers.kernels.native import availability, builder, compiler, cpu, ffi, language, threads

LIBC = ctypes.CDLL(None)
LIBC.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
ARM_LIBRARIES = "/usr/aarch64-linux-gnu"
BASE = 2**40


@contextlib.contextmanager
def planned_for(processor=None, cores=2, runner=None):
    """Programs lowered inside use these. `runner(launch, inputs, outputs)` gives the outputs. Yields the launches."""
    launches, custom_call, processor = [], ffi.custom_call, processor or cpu.host()

    def lower(launch, ctx, *operands):
        launches.append(launch)
        if runner is None:
            return custom_call(launch, ctx, *operands)
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_out]
        callback = partial(jax.pure_callback, lambda *inputs: runner(launch, map(np.asarray, inputs), types), types)
        return mlir.lower_fun(callback)(ctx, *operands)

    with (
        mock.patch.object(ffi, "custom_call", lower),
        mock.patch.object(cpu, "usable_cores", lambda: cores),
        mock.patch.object(availability, "usable_cpu", lambda: processor),
    ):
        yield launches


def unwritten(types):
    """Every float in these is NaN, so reading one before it is written shows."""
    return [np.full(t.size * t.dtype.itemsize, 255, np.uint8).view(t.dtype).reshape(t.shape) for t in types]


def _guarded(array, at_end, is_input):
    """A copy that touches a page which cannot be read or written."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    start = page + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    protections = [(0, page, 0), (page + size, page, 0)] + [(page, size, mmap.PROT_READ)] * is_input
    for offset, length, allowed in protections:
        assert LIBC.mprotect(memory.ctypes.data + offset, length, allowed) == 0
    return copy


def between_guard_pages(launch, inputs, types):
    """Once with each array against the page before it, and once against the page after it."""
    pointer, index, inputs, results = ctypes.c_void_p, ctypes.c_int64, list(inputs), []
    kernel = ctypes.CFUNCTYPE(None, pointer, pointer, pointer, index, index)(compiler.address(launch.function))
    for at_end in (False, True):
        arrays = [_guarded(array, at_end, True) for array in inputs]
        arrays += [_guarded(array, at_end, False) for array in unwritten([*types, *launch.scratch])]
        counters = np.zeros((1 + launch.threads) * threads.SPACING, np.uint8)
        tables = np.array([array.ctypes.data for array in arrays]), np.array(launch.sizes), counters
        tables = [_guarded(table, at_end, False) for table in tables]
        with ThreadPoolExecutor(launch.threads) as pool:
            list(pool.map(partial(kernel, *(t.ctypes.data for t in tables), launch.threads), range(launch.threads)))
        results.append([array.copy() for array in arrays[len(inputs) :][: len(types)]])
    assert [array.tobytes() for array in results[0]] == [array.tobytes() for array in results[1]]
    return results[0]


def with_callees(function):
    return list(dict.fromkeys([function, *(f for callee in function.callees for f in with_callees(callee))]))


def under_qemu(folder, launch, inputs, types):
    """Each thread is a process. They map one file, which holds the tables, the counters and the arrays."""
    inputs = list(inputs)
    arrays = [*inputs, *unwritten([*types, *launch.scratch])]
    counters = np.zeros((2 + launch.threads) * threads.SPACING, np.uint8)
    parts = [np.zeros(len(arrays), np.int64), np.array(launch.sizes), counters, *arrays]
    *starts, size = itertools.accumulate((-(-part.nbytes // 128) * 128 for part in parts), initial=0)
    parts[0][:] = BASE + np.array(starts[3:])
    memory = np.memmap(folder / "memory", np.uint8, "w+", shape=size)
    for start, part in zip(starts, parts):
        memory[start : start + part.nbytes] = np.frombuffer(part.tobytes(), np.uint8)

    def write_main(_):
        addresses, sizes, members = (language.as_value(BASE + start).cast("inttoptr", "ptr") for start in starts[:3])
        flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | 0x10, 0  # MAP_FIXED, of the standard input
        language.call("mmap", "ptr", BASE, size, *flags, 0)
        members = threads.Counter(members)
        team = members.following(1).address, launch.threads, members.add(1)
        language.call(language.address_of(launch.function), "void", addresses, sizes, *team)
        language.call("_exit", "void", 0)

    main = builder.define(cpu.NEON, np.dtype(np.float32), [], write_main)
    objects = [folder / f"{function.name}.o" for function in with_callees(main)]
    for function, path in zip(with_callees(main), objects):
        if not path.exists():
            path.write_bytes(compiler.object_code(function, "aarch64-unknown-linux-gnu"))
    libraries = [f"{ARM_LIBRARIES}/lib/libc.so.6", "--dynamic-linker=/lib/ld-linux-aarch64.so.1"]
    subprocess.run(["aarch64-linux-gnu-ld", "-e", main.name, "-o", folder / "main", *objects, *libraries], check=True)
    with open(folder / "memory", "r+b") as file:
        command = ["qemu-aarch64-static", "-L", ARM_LIBRARIES, folder / "main"]
        processes = [subprocess.Popen(command, stdin=file) for _ in range(launch.threads)]
        assert [process.wait(300) for process in processes] == [0] * launch.threads
    places = list(zip(starts[3:], arrays))[len(inputs) :][: len(types)]
    return [np.array(memory[start : start + a.nbytes]).view(a.dtype).reshape(a.shape) for start, a in places]
