"""Train a small FOMO detector that finds handwritten digits, and write it with four scenes."""

from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from sklearn.datasets import load_digits

HERE = Path(__file__).parent
CELL, CELLS = 8, 12


def scene(rng, images, classes):
    """Return 96 x 96 pixels with five digits, and the class at each cell, from 1."""
    pixels, grid = rng.uniform(0, 0.15, (CELL * CELLS,) * 2), np.zeros((CELLS, CELLS), int)
    for place in rng.choice(16, 5, replace=False):
        row, column, index = 3 * (place // 4) + 1, 3 * (place % 4) + 1, rng.integers(len(images))
        top, left = CELL * np.array([row, column]) - 4 + rng.integers(-2, 3, 2)
        pixels[top : top + 16, left : left + 16] += np.kron(images[index] / 19, np.ones((2, 2)))
        grid[row, column] = classes[index] + 1
    return pixels[..., None].astype(np.float32), grid


def main():
    rng, digits, layers = np.random.default_rng(0), load_digits(), tf.keras.layers
    tf.keras.utils.set_random_seed(0)
    scenes = (scene(rng, digits.images[:1500], digits.target[:1500]) for _ in range(1000))
    x, y = map(np.array, zip(*scenes, strict=True))
    hidden = [
        layers.Conv2D(width, 3, stride, "same", activation="relu")
        for width, stride in ((8, 2), (16, 2), (24, 2), (32, 1))
    ]
    scores = layers.Conv2D(11, 1, activation="softmax")
    model = tf.keras.Sequential([layers.Input((96, 96, 1)), *hidden, scores])
    model.compile(tf.keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=8, epochs=16, verbose=0)

    fixed = tf.keras.Sequential([layers.Input((96, 96, 1), batch_size=1), model])
    converter = tf.lite.TFLiteConverter.from_keras_model(fixed)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([one[None]] for one in x[:50])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    (HERE / "fomo.tflite").write_bytes(converter.convert())

    (HERE / "scenes").mkdir(exist_ok=True)
    for name in "abcd":
        pixels, grid = scene(rng, digits.images[1500:], digits.target[1500:])
        Image.fromarray(np.uint8(255 * pixels[..., 0])).save(HERE / "scenes" / f"{name}.png")
        rows = (
            f"{grid[row, column] - 1} {(column + 0.5) / CELLS:.3f} {(row + 0.5) / CELLS:.3f}"
            for row, column in np.argwhere(grid)
        )
        (HERE / "scenes" / f"{name}.txt").write_text("".join(f"{r} 0.167 0.167\n" for r in rows))


if __name__ == "__main__":
    main()
