"""Compiling a function on first use, and keeping the machine code on disk."""

import hashlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from microtwin.interpreter.native.codegen.ir import Value, write_function
from microtwin.interpreter.native.codegen.isa import Isa

Body = Callable[[Value], None]

_PACKAGE = Path(__file__).parents[1]
_DIGEST_BYTES = hashlib.sha256().digest_size
_lock = threading.Lock()
_addresses: dict[tuple[str, Isa], int] = {}


def function_address(description: str, isa: Isa, body: Body) -> int:
    """Of `body`, compiled. The description must tell it from every other function."""
    with _lock:
        if (description, isa) not in _addresses:
            name = "k" + hashlib.sha256(f"{_version()} {isa} {description}".encode()).hexdigest()
            code = _read(name)
            if code is None:
                _announce()
                machine = target_machine(isa)
                code = machine.emit_object(optimized_module(name, isa, body, machine))
                _write(name, code)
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
    return llvm.create_mcjit_compiler(
        llvm.parse_assembly(""), _target().create_target_machine(jit=True)
    )


@cache
def _version() -> str:
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.get_process_triple()}".encode())
    for source in sorted(_PACKAGE.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


@cache
def _announce() -> None:
    message = "microtwin: compiling kernels for this processor; later runs reuse them"
    print(message, file=sys.__stderr__, flush=True)


def _folders() -> list[Path]:
    """Where machine code may be kept, the preferred place first."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "microtwin", _version())]
    user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return [Path(user, "microtwin", _version()), _PACKAGE / "__pycache__" / _version()]


def _read(name: str) -> bytes | None:
    for folder in _folders():
        with suppress(OSError):
            stored = (folder / name).read_bytes()
            # A damaged file would crash the process.
            if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                return stored[_DIGEST_BYTES:]
    return None


def _write(name: str, code: bytes) -> None:
    """With nowhere to write, each process compiles for itself."""
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            temporary = folder / f"{os.urandom(8).hex()}.tmp"
            temporary.write_bytes(hashlib.sha256(code).digest() + code)
            temporary.replace(folder / name)
            return
