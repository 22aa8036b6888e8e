"""Random sliding windows for generated convolutions and pools."""

from dataclasses import dataclass

from microtwin.schema import Activation, Padding


def draw_activation(b):
    clamping = Activation.RELU, Activation.RELU_N1_TO_1, Activation.RELU6
    return b.choice(*[Activation.NONE] * 3, *clamping)


@dataclass
class DrawnWindow:
    """Each pair is (rows, columns)."""

    input: tuple
    output: tuple
    taps: tuple
    options: dict


def draw_window(b, largest_taps=4, dilated=False):
    padding = b.choice(*Padding)
    options = {"padding": padding, "fused_activation_function": draw_activation(b)}
    axes = []
    for axis in "hw":
        taps, stride = b.integer(1, largest_taps), b.choice(1, 1, 2, 3)
        dilation = b.choice(1, 1, 2, 3) if dilated else 1
        reach = 1 if padding == Padding.SAME else (taps - 1) * dilation + 1
        size = reach + b.integer(0, 8)
        axes.append((size, (size - reach) // stride + 1, taps))
        options[f"stride_{axis}"] = stride
        if dilated:
            options[f"dilation_{axis}_factor"] = dilation
    return DrawnWindow(*zip(*axes, strict=True), options)
