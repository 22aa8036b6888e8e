"""Compiling a function on first use."""

import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from microtwin.interpreter.backends.llvm.codegen.cache import entry_name, read, write
from microtwin.interpreter.backends.llvm.codegen.ir import Value, write_function
from microtwin.interpreter.backends.llvm.codegen.isa import Isa

Body = Callable[[Value], None]

_lock = threading.Lock()
_addresses: dict[tuple[str, Isa], int] = {}


def function_address(description: str, isa: Isa, body: Body) -> int:
    """Return the address of `body`, compiled. No other function may have this description."""
    with _lock:
        if (description, isa) not in _addresses:
            name = entry_name(f"{isa} {description}")
            code = read(name)
            if code is None:
                _announce()
                machine = target_machine(isa)
                code = machine.emit_object(optimized_module(name, isa, body, machine))
                write(name, code)
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[description, isa] = engine.get_function_address(name)
        return _addresses[description, isa]


@cache
def target_machine(isa: Isa) -> Any:
    return _target().create_target_machine(isa.cpu, isa.features, opt=2, jit=True)


def optimized_module(name: str, isa: Isa, body: Body, machine: Any) -> Any:
    module = llvm.parse_assembly(write_function(name, isa, body))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels spell out their vectors and unrolling, so a few passes do, and compile quickly.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@cache
def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple())


@cache
def _engine() -> Any:
    machine = _target().create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


@cache
def _announce() -> None:
    message = "microtwin: compiling kernels for this processor; later runs reuse them"
    print(message, file=sys.__stderr__, flush=True)
