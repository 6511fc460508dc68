"""From a function's text to machine code. Only this file and `cpu.py` use llvmlite, and they import it on demand."""

import ctypes
import functools
import sys
import threading
from typing import Any

from .builder import Function
from .cpu import Cpu

_lock = threading.RLock()
_addresses: dict[Function, int] = {}


def _machine(cpu: Cpu, triple: str | None) -> Any:
    """Without a triple, for this process."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    options = {"jit": True} if triple is None else {"reloc": "pic", "codemodel": "small"}
    return target.create_target_machine(cpu.model, cpu.extras, **options)


def _optimised(function: Function, machine: Any) -> Any:
    """Kernels are written as they should run, so a few quick passes do."""
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(function.text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module


def object_code(function: Function, triple: str) -> bytes:
    """For any platform, without its callees."""
    machine = _machine(function.cpu, triple)
    return machine.emit_object(_optimised(function, machine))


def system_functions() -> dict[str, Any]:
    """All that kernels need of the operating system."""
    if sys.platform == "win32":
        library, system = ctypes.CDLL("ucrtbase"), ctypes.windll
        functions = {"calloc": library.calloc, "free": library.free, "sched_yield": system.kernel32.SwitchToThread}
        return functions | {"__chkstk": system.ntdll["__chkstk"]}  # which LLVM calls for a large stack frame
    names = ["calloc", "free", "sched_yield"] + ["madvise"] * (sys.platform == "linux")
    return {name: getattr(ctypes.CDLL(None), name) for name in names}


@functools.cache
def _loader(cpu: Cpu) -> tuple[Any, Any]:
    """Machine code lives as long as its loader."""
    import llvmlite.binding as llvm

    for name, function in system_functions().items():
        llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    machine = _machine(cpu, None)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine), machine


def address(function: Function) -> int:
    """Compiles the function and its callees, each once."""
    with _lock:
        if function not in _addresses:
            for callee in function.callees:
                address(callee)
            loader, machine = _loader(function.cpu)
            loader.add_module(_optimised(function, machine))
            loader.finalize_object()
            _addresses[function] = loader.get_function_address(function.name)
        return _addresses[function]
