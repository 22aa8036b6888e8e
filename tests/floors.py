"""Each command at the oldest versions that pyproject.toml allows: python tests/floors.py FOLDER

FOLDER becomes a new virtual environment with exactly those versions.
"""

import shlex
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRAS = ("optimal", "cluster")

# Between them they reach every dependency. They run in order, in a copy of examples/digits.
COMMANDS = """
examples
run digits_int8.tflite seven.png five.csv --resize stretch --labels labels.txt --target native
run digits_int8.tflite seven.png -o scores.wav
run digits_int8.tflite test_set.npz --random 2 -o scores.csv --real --json
stream digits_int8.tflite scan.npy --sample-rate 100 --hop 80ms --html scores.html
inspect digits_int8.tflite
profile digits_int8.tflite --runs 1
check digits_int8.tflite --device nrf52840
memory digits_int8.tflite --html arena.html
latency digits_int8.tflite --device nrf52840
devices dependencies.lock
optimize digits_int8.tflite --device cortex-m4 --overlap --split --strip -o small.tflite
fix digits_int8.tflite --device esp32-s3 -o fixed.tflite
golden record digits_int8.tflite --random 3 --layers --device cortex-m4 -o golden.npz
golden check digits_int8.tflite golden.npz
diff digits_float.tflite digits_int8.tflite test_set.npz --min-snr 30
eval digits_int8.tflite test_set.npz --require auc>=0.9 --workers 2
export digits_int8.tflite --device cortex-m4 --golden golden.npz -o firmware
compile digits_int8.tflite --device nrf52840 --golden golden.npz -o compiled
quantize digits_float.tflite test_set.npz -o quantized.tflite
calibrate --help
"""
PREPARATION = """
import numpy as np
np.save("scan.npy", np.load("test_set.npz")["x"][:4].reshape(-1, 8))
open("dependencies.lock", "w").write('''target: esp32s3
dependencies:
  espressif/esp-tflite-micro: {version: 1.3.3}
  espressif/esp-nn: {version: 1.1.2}''')
"""
# What no command above reaches: the solver, which a small model does not need, and a cluster.
PROGRAM = """
import random, microtwin
from distributed import LocalCluster
from microtwin.static_alloc import Buffer, TensorKey
from microtwin.static_alloc.packing import ArenaPacker
from microtwin.tools.cli.app import COMMANDS

rng = random.Random(2)
spans = [sorted(rng.sample(range(30), 2)) for _ in range(40)]
sizes = [16 * rng.randint(1, 999) for _ in spans]
buffers = [Buffer(TensorKey(0, i), sizes[i], a, min(z, a + 8)) for i, (a, z) in enumerate(spans)]
packer = ArenaPacker(buffers).search()
packer.solve(0.001)
assert not packer.is_optimal, "the solver did not run out of time"
with LocalCluster(n_workers=1, processes=False, protocol="tcp", dashboard_address=None) as cluster:
    microtwin.evaluate("digits_int8.tflite", "test_set.npz", scheduler=cluster.scheduler_address)
print(*COMMANDS)
"""


def main(folder):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (need for extra in EXTRAS for need in project["optional-dependencies"][extra])
    pins = [need.replace(">=", "==") for need in (*project["dependencies"], *extras)]
    venv.create(folder, clear=True, with_pip=True)
    tools, work = folder / "bin", shutil.copytree(ROOT / "examples" / "digits", folder / "work")

    def run(tool, *arguments):
        print(tool, shlex.join(arguments)[:100].replace("\n", " "), flush=True)
        return subprocess.check_output([tools / tool, *arguments], cwd=work, text=True)

    run("pip", "install", "--quiet", "--editable", str(ROOT), *pins)
    run("python", "-c", PREPARATION)
    lines = [line.split() for line in COMMANDS.strip().splitlines()]
    commands = run("python", "-c", PROGRAM).split()
    assert not set(commands) - {line[0] for line in lines}, "a command has no line here"
    for line in lines:
        run("microtwin", *line)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
