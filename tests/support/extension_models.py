"""The models of examples/extending. To write them: PYTHONPATH=tests python THIS_FILE"""

from support.builder import Builder
from support.shared import ROOT

FOLDER = ROOT / "examples" / "extending"


def soft_clip():
    b = Builder()
    source = b.input((1, 4), "int8", 1 / 16, 0, name="signal")
    b.custom("SoftClip", [source], [b.output((1, 4), "int8", 1 / 128, 0, name="clipped")])
    return b.build()


def moving_average():
    b = Builder()
    source = b.input((1, 4), name="signal")
    b.custom("MovingAverage", [source], [b.output((1, 4), name="smoothed")], window=3)
    return b.build()


def dead_zone():
    b = Builder()
    source = b.input((1, 4), "int8", 1.0, 0, name="signal")
    b.custom("DeadZone", [source], [b.output((1, 4), "int8", 1.0, 0, name="gated")], raw=b"\x14")
    return b.build()


MAKERS = soft_clip, moving_average, dead_zone

if __name__ == "__main__":
    for make in MAKERS:
        (FOLDER / f"{make.__name__}.tflite").write_bytes(make())
