"""microtwin on Windows Python under Wine: python tests/windows.py FOLDER [PYTEST ARGUMENTS]

FOLDER holds Wine's prefix, which is set up once. The manual's examples run here and there, and
must write the same files; then part of the suite runs there. With arguments, only pytest runs.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).parents[1]
PYTHON_VERSION = "3.12"
PYTHON = r"C:\py\python.exe"
TEST_TOOLS = ("pytest", "pytest-xdist", "hypothesis")
QUICK = (
    "tests/release",
    "tests/schema",
    "tests/tools/cli",
    "tests/tools/common",
    "tests/tools/golden",
    "tests/interpreter/test_arithmetic.py",
    "tests/interpreter/ops/test_convolution.py",
    "tests/interpreter/ops/test_fully_connected.py",
)
MANUAL = "tests/test_docs.py::test_examples"


def run(*command, cwd=ROOT, **options):
    print(*command, flush=True)
    subprocess.run(command, cwd=cwd, check=True, **options)


class Wine:
    def __init__(self, folder):
        self.folder, self.drive = folder, folder / "prefix" / "drive_c"
        self.source = folder / "source"  # Built in place, a wheel would keep deleted modules.
        # Without CI set, tests skip where they miss a compiler.
        self.environment = {name: value for name, value in os.environ.items() if name != "CI"} | {
            "WINEPREFIX": str(self.drive.parent),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe=",
            "WINEPATH": r"C:\py;C:\py\Scripts;C:\py\Library\bin",
            "LC_ALL": "C.UTF-8",
        }

    def run(self, *command):
        """Windows Python starts only if its output is a pipe or a console."""
        piped = "bash", "-o", "pipefail", "-c", 'wine "$@" 2>&1 </dev/null | cat', "wine"
        run(*piped, *command, cwd=self.source, env=self.environment)

    def install_python(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.source.mkdir(parents=True)
        self.run("wineboot", "--init")
        self.run("winecfg", "-v", "win10")
        home = self.drive / "py"
        create = "micromamba create --yes --quiet --platform win-64 --channel conda-forge --prefix"
        run(*create.split(), home, f"python={PYTHON_VERSION}")
        shutil.rmtree(home / "lib", ignore_errors=True)  # Wine would take it for Lib.
        # Wine 8 aborts in _wmi and CopyFile2, and lacks the library that pydantic's core links.
        (home / "DLLs" / "_wmi.pyd").unlink()
        (home / "Lib/site-packages/sitecustomize.py").write_text(
            "import _winapi\ndel _winapi.CopyFile2"
        )
        exports = self.folder / "bcryptprimitives.def"
        exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
        library = self.drive / "windows/system32/bcryptprimitives.dll"
        run("ld", "-m", "i386pep", "--shared", "-e", "0", "-o", library, exports)
        (self.folder / "ready").touch()

    def install_microtwin(self):
        wheels, pip = self.folder / "wheels", (sys.executable, "-m", "pip", "--quiet")
        source = self.source
        shutil.rmtree(source, ignore_errors=True)
        shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
        run(*pip, "wheel", "--no-deps", "--wheel-dir", source, source)
        (wheel,) = source.glob("*.whl")
        (wheels / wheel.name).unlink(missing_ok=True)  # pip would read its old dependencies.
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
        pins = [
            p for p in project["optional-dependencies"]["dev"] if p.split("==")[0] in TEST_TOOLS
        ]
        platform = "--platform", "win_amd64", "--python-version", PYTHON_VERSION
        wanted = wheel, *pins, "colorama", "pip"  # pip judges markers for this system.
        run(*pip, "download", *platform, "--only-binary", ":all:", "--dest", wheels, *wanted)
        install = PYTHON, f"{max(wheels.glob('pip-*.whl'))}/pip", "--isolated", "install", "--quiet"
        self.run(*install, "--no-index", "--no-deps", "--force-reinstall", wheel)
        self.run(*install, "--no-index", "--find-links", wheels, wheel, *pins)


def content(path):
    """Return a file's bytes, or for reports and images what does not depend on the system."""
    if path.suffix == ".png":  # Pillow's builds compress differently.
        return Image.open(path).tobytes()
    if path.suffix == ".json":  # A time's last digit depends on the maths library.
        text = path.read_text("utf-8").replace("\\\\", "/")
        return json.loads(text, parse_float=lambda number: f"{float(number):.12g}")
    return path.read_bytes().replace(b"\\", b"/") if path.suffix == ".html" else path.read_bytes()


def written_files(folder):
    """Return the content of each file that the manual's examples wrote."""
    files = {}
    for path in folder.glob("test_examples*/**/*"):
        parts = path.relative_to(folder).parts
        is_output = "examples" not in parts and not any(part[0] in "._" for part in parts)
        if path.is_file() and is_output and not parts[0].endswith("current"):
            files["/".join(parts)] = content(path)
    return files


def main(folder, *arguments):
    wine, pytest = Wine(folder), ("-m", "pytest", "-q", "-p", "no:cacheprovider")
    if not (folder / "ready").exists():
        wine.install_python()
    wine.install_microtwin()
    if arguments:
        return wine.run(PYTHON, *pytest, *arguments)
    run(sys.executable, *pytest, MANUAL, "--basetemp", folder / "linux")
    wine.run(PYTHON, *pytest, MANUAL, "--basetemp", r"C:\windows_files")
    ours, theirs = written_files(folder / "linux"), written_files(wine.drive / "windows_files")
    assert len(theirs) > 20, "the manual's examples wrote too few files to compare"
    differing = [name for name in theirs if theirs[name] != ours.get(name)]
    assert not differing, f"these files differ from Linux's: {differing}"
    print(f"All {len(theirs)} files written under Windows equal Linux's.")
    return wine.run(PYTHON, *pytest, *QUICK)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
