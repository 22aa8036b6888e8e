"""Running compiled models on emulated cores under QEMU, and measuring them there.

A traced build reports every layer and its instructions. A plain build is what users link, so
total instructions, loads, stack and size come from that one.
"""

import atexit
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from microtwin.codegen import Target
from support.compiled import STRICT, assert_runs_equal, call, parse_records, script_of

_ICOUNT_SHIFT = 5
"""An instruction takes 2 ** 5 ns of the emulator's time, which is about one tick of a board."""
_LARGE_CONSTANT = 1024
_ENTRY_POINTS = "reset", "input", "run", "trace", "output"


@dataclass(frozen=True)
class Board:
    target: Target
    """What `compile` writes for this core."""
    tools: str
    flags: str
    emulator: str
    memory: int
    """Where 16 MiB of RAM start, which hold the firmware too."""
    counter: int = 0

    @property
    def is_arm(self):
        return self.tools.startswith("arm")

    @property
    def gcc(self):
        library = [] if self.is_arm else ["--specs=picolibc.specs"]
        return [f"{self.tools}-gcc", *self.flags.split(), *library]


_ARM, _MPS2 = "arm-none-eabi", (0x21000000, 0x40028018)
BOARDS = {
    "m0": Board(
        Target("cortex-m0"), _ARM, "-mcpu=cortex-m0plus -mthumb", "arm -M mps2-an385", *_MPS2
    ),
    "m4": Board(
        Target("dsp", has_fpu=True),
        _ARM,
        "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16",
        "arm -M mps2-an386",
        *_MPS2,
    ),
    "m55": Board(
        Target("helium", has_fpu=True),
        _ARM,
        "-mcpu=cortex-m55 -mthumb -mfloat-abi=hard",
        "arm -M mps3-an547",
        *(0x60000000, 0x49302018),
    ),
    "rv32": Board(
        Target("portable"),
        "riscv64-unknown-elf",
        "-march=rv32imc -mabi=ilp32",
        "riscv32 -M virt -bios none",
        0x80001000,
    ),
}

_TOOLS = "arm-none-eabi-gcc riscv64-unknown-elf-gcc clang qemu-system-arm qemu-system-riscv32"
_MISSING = [tool for tool in _TOOLS.split() if not shutil.which(tool)]
# In CI, a test that misses a tool fails instead.
needs_emulators = pytest.mark.skipif(
    bool(_MISSING) and not os.environ.get("CI"), reason=f"not installed: {', '.join(_MISSING)}"
)


@dataclass
class Measured:
    """Of a plain build. The counts are those of its last run."""

    instructions: int
    stack: int
    flash: int
    """Code and constants, with what they need of the C library."""
    sizes: dict
    """The bytes of each function and constant."""
    code: int
    by_layer: list
    """Instructions, in the order of `program.layers`. They come from the traced build."""
    loads: int | None = None


def run_on_core(jobs, core, *, compiler="gcc", level="-O2"):
    """Return the traced `Run`s of each (program, runs), all in one firmware.

    Each `Run` has `by_layer`, the instructions of each of `program.layers`.
    """
    with tempfile.TemporaryDirectory() as folder:
        firmware = _Firmware(Path(folder), BOARDS[core], jobs, compiler, level, trace=True)
        return firmware.run()


def assert_exact_on_core(jobs, core, **options):
    """Every layer of each (program, reference interpreter, runs) is exact. Return the `Run`s."""
    results = run_on_core([(program, runs) for program, _, runs in jobs], core, **options)
    for number, (job, found) in enumerate(zip(jobs, results, strict=True)):
        try:
            assert_runs_equal(*job, found)
        except AssertionError as error:
            error.add_note(f"{core}, {options}: program {number}, {_kernels(job[0])}")
            raise
    return results


def measure(program, reference, runs, core, *, compiler="gcc", level="-O2", loads=False):
    """Return a program's costs, once both its builds have been exact."""
    jobs = [(program, reference, runs)]
    [traced] = assert_exact_on_core(jobs, core, compiler=compiler, level=level)
    with tempfile.TemporaryDirectory() as folder:
        firmware = _Firmware(Path(folder), BOARDS[core], [(program, runs)], compiler, level)
        [plain] = firmware.run()
        for ours, theirs in zip(plain, traced, strict=True):
            assert ours.status == theirs.status
            assert [x.tobytes() for x in ours.outputs] == [x.tobytes() for x in theirs.outputs]
        lost = sum(traced[-1].by_layer) - plain[-1].instructions
        assert lost < 2**31, "the run is too long for the board's 32-bit counter"
        return Measured(
            plain[-1].instructions,
            max(run.stack for run in plain),
            *firmware.linked_size(),
            traced[-1].by_layer,
            firmware.loads() // len(runs) if loads else None,
        )


def _kernels(program):
    return " ".join(dict.fromkeys(c.function for layer in program.layers for c in layer.calls))


@cache
def compiler_command(board, compiler):
    """Clang borrows the C library of GCC, which also links."""
    if compiler == "gcc":
        return board.gcc
    listed = call(*board.gcc, "-M", "-include", "math.h", "-xc", os.devnull).decode().split()
    headers = next(Path(word).parent for word in listed if word.endswith("/math.h"))
    target = ["--target=arm-none-eabi", "-fshort-enums"] if board.is_arm else ["--target=riscv32"]
    return ["clang", *target, *board.flags.split(), "-isystem", headers]


@cache
def _driver(board):
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    source = Path(__file__).with_name("bare_metal_driver.c")
    call(*board.gcc, "-O2", f"-DCOUNTER={board.counter}", "-c", source, "-o", folder / "driver.o")
    return folder / "driver.o"


# Data have pages of their own, since QEMU is slow to write where it has translated code.
_LINKER_SCRIPT = """SECTIONS {{
  .vectors {vectors} : {{ KEEP(*(.vectors)) }}
  .driver {memory} : {{ *driver.o(.text*) }}
  .text : {{ *(.text*) }}
  .rodata : {{ *(.rodata* .srodata*) }}
  .ARM.exidx : {{ *(.ARM.exidx*) }}
  .data ALIGN(4096) : {{ *(.data* .sdata* .bss* .sbss* COMMON) }}
  free_memory = ALIGN(32) + 16;
  stack_top = {memory} + 0xFFF000;
}}"""


class _Firmware:
    def __init__(self, folder, board, jobs, compiler, level, trace=False):
        self.folder, self.board, self.jobs = folder, board, jobs
        names = [f"program{number}" for number in range(len(jobs))]
        table, script = [], np.int32(len(jobs)).tobytes()
        for name, (program, runs) in zip(names, jobs, strict=True):
            self._write_program(name, program, trace)
            fed = "0" if program.input_rows else f"{name}_input"
            table += [
                f"{name}_reset",
                fed,
                f"{name}_{'trace' if trace else 'run'}",
                f"{name}_output",
            ]
            script += np.int32(len(program.layers)).tobytes() + script_of(program, runs)
        (folder / "script").write_bytes(script)
        (folder / "jobs.s").write_text(
            ".section .rodata\n.balign 4\n.global programs, script\n"
            f'programs: .word {", ".join(table)}\nscript: .incbin "script"\n'
        )
        (folder / "link.ld").write_text(
            _LINKER_SCRIPT.format(memory=board.memory, vectors=0 if board.is_arm else 0x80000000)
        )
        flags = *STRICT, level, "-ffunction-sections", "-fdata-sections", "-pipe", "-c"
        sources = (f"{name}/{name}.c" for name in names)
        self._call(*compiler_command(board, compiler), *flags, *sources)
        self._link("firmware", "-estart", _driver(board), "jobs.s", *(f"{n}.o" for n in names))

    def _call(self, *command):
        return call(*command, cwd=self.folder).decode()

    def _link(self, output, *arguments):
        flags = "-nostartfiles", "-Tlink.ld", "-Wl,--gc-sections"
        self._call(*self.board.gcc, *flags, *arguments, "-lm", "-o", output)

    def _write_program(self, name, program, trace):
        """Its entry points get names of their own, and its weights bypass the compiler."""
        folder = self.folder / name
        folder.mkdir()
        header, code = program.files(trace=trace).values()
        constants = {d.name: d for d in program.definitions if d.values is not None}

        def included(match):
            found = constants.get(match[2])
            if not found or found.values.nbytes < _LARGE_CONSTANT:
                return match[0]
            (folder / found.name).write_bytes(found.values.tobytes())
            # It is no better aligned than C promises.
            alignment = found.alignment or found.values.itemsize
            lines = [
                f'.pushsection .rodata.{found.name}, \\"a\\"',
                f".balign {2 * alignment}\\n.space {alignment}",
                f'{found.name}: .incbin \\"{name}/{found.name}\\"',
                f".size {found.name}, {found.values.nbytes}\\n.popsection",
            ]
            assembly = "\\n".join(lines)
            return f'extern {match[1]};\n__asm__("{assembly}");'

        code = re.sub(r"static (const \w+ (\w+)\[\d+\]) = \{[^}]*\};", included, code)
        if trace and program.layers:
            before, entry, after = code.rpartition(f"int {program.name}_trace(")
            after, count = re.subn(
                r".*run_layer\(.*", r"start_layer(layer);\n\g<0>\nstop_layer(layer);", after
            )
            assert count == 1
            code = f"{before}void start_layer(int), stop_layer(int);\n{entry}{after}"
        renames = "".join(f"#define {program.name}_{x} {name}_{x}\n" for x in _ENTRY_POINTS)
        (folder / f"{program.name}.h").write_text(header)
        (folder / f"{name}.c").write_text(renames + code)

    def _emulate(self, *options):
        command = f"qemu-system-{self.board.emulator}".split()
        command += ["-nodefaults", "-display", "none", "-semihosting", "-kernel", "firmware"]
        return subprocess.run(
            [*command, *options], cwd=self.folder, capture_output=True, text=True, timeout=1800
        )

    def run(self):
        # RISC-V's counter counts nanoseconds, and would wrap after 134 million instructions.
        ended = self._emulate("-icount", f"shift={_ICOUNT_SHIFT * self.board.is_arm}")
        assert (self.folder / "records").exists(), ended.stderr
        records, results = memoryview((self.folder / "records").read_bytes()), []
        for number, (program, runs) in enumerate(self.jobs):
            found, records = parse_records(records, program, len(runs))
            assert len(found) == len(runs), f"program {number}, {_kernels(program)}: {ended.stderr}"
            for run in found:
                run.stack, rate, *ticks = np.frombuffer(run.costs, np.uint32).tolist()
                run.instructions, *run.by_layer = (round(x * 1e6 / rate) for x in ticks)
            results.append(found)
        assert ended.returncode == 0, ended.stderr
        return results

    def linked_size(self):
        """Return the flash of the first program alone, that of each symbol, and its code."""
        roots = (f"-uprogram0_{name}" for name in ("reset", "input", "output"))
        library = ["--specs=nano.specs"] * self.board.is_arm  # As TFLM's size was measured.
        self._link("alone", "-eprogram0_run", *library, *roots, "program0.o")
        listed = self._call(f"{self.board.tools}-size", "-A", "alone")
        sections = Counter({x: int(n) for x, n in re.findall(r"^(\.\S+) +(\d+)", listed, re.M)})
        symbols = self._call(f"{self.board.tools}-nm", "-S", "alone")
        sizes = {x: int(n, 16) for n, x in re.findall(r"^\w+ (\w+) \w (\S+)$", symbols, re.M)}
        flash = sum(sections[name] for name in (".text", ".rodata", ".ARM.exidx", ".data"))
        return flash, sizes, sections[".text"]

    def loads(self):
        """Return how many registers an Arm core loads in all runs, from QEMU's log of blocks."""
        listing = self._call(f"{self.board.tools}-objdump", "-d", "-j", ".text", "firmware")
        lines = re.findall(r"^ *(\w+):\t[0-9a-f ]+\t(\S+)\t?([^\n@;]*)", listing, re.M)
        loaded = {int(address, 16): _registers_loaded(*text) for address, *text in lines}
        where = f"{min(loaded):#x}..{max(loaded):#x}"
        ended = self._emulate("-d", "in_asm,exec,nochain", "-dfilter", where, "-D", "blocks")
        assert ended.returncode == 0, ended.stderr
        total, blocks, latest = 0, {}, None
        with (self.folder / "blocks").open() as log:
            for line in log:
                if line.startswith("Trace"):  # A block runs straight after its listing.
                    if latest is not None:
                        blocks[line], latest = latest, None
                    total += blocks[line]
                elif line.startswith("0x"):
                    latest = (latest or 0) + loaded[int(line.partition(":")[0], 16)]
        assert total
        return total


def _registers_loaded(mnemonic, operands):
    if re.match(r"v?(ldm|pop)", mnemonic):
        spans = re.findall(r"([a-z]+)(\d*)(?:-[a-z](\d+))?", operands.partition("{")[2])
        return sum(
            (int(last) - int(first) + 1 if last else 1) * (1 + (bank == "d"))
            for bank, first, last in spans
        )
    if not re.match("v?ldr", mnemonic):
        return 0
    return 2 if mnemonic.startswith("ldrd") or operands.startswith("d") else 1
