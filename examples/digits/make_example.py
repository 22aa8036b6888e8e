"""Trains a small CNN on handwritten digits, and writes every other file of this folder.

Needs TensorFlow, scikit-learn and Pillow, none of which microtwin needs to run the result.
"""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

HERE = Path(__file__).parent
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
PICTURED = ["two", "four", "seven"]


def load():
    """The shades 0 to 16 become 8-bit pixels, so that a picture holds a sample exactly."""
    digits = load_digits()
    pixels = np.rint(digits.images * 255 / 16).astype(np.uint8)[..., np.newaxis]
    labels = digits.target.astype(np.uint8)
    return train_test_split(pixels, labels, test_size=360, stratify=labels, random_state=0)


def real(pixels):
    return (pixels / 255).astype(np.float32)


def train(pixels, labels):
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Input((8, 8, 1), name="pixels"),
            layers.Conv2D(8, 3, padding="same", activation="relu", name="conv"),
            layers.DepthwiseConv2D(3, padding="same", activation="relu", name="depthwise"),
            layers.Conv2D(24, 1, activation="relu", name="pointwise"),
            layers.MaxPool2D(name="pool"),
            layers.Flatten(name="flatten"),
            layers.Dense(10, activation="softmax", name="dense"),
        ],
        name="digits",
    )
    model.compile(tf.keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
    model.fit(real(pixels), labels, epochs=25, verbose=0)
    return model


def convert(model, calibration=None):
    with tempfile.TemporaryDirectory() as folder:
        # A fixed batch size keeps SHAPE and its followers out of the graph.
        signature = [tf.TensorSpec((1, 8, 8, 1), name="pixels")]
        model.export(folder, input_signature=signature, verbose=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        if calibration is not None:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: ([x[np.newaxis]] for x in calibration)
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
            converter.inference_input_type = converter.inference_output_type = tf.int8
        return converter.convert()


def main():
    train_pixels, test_pixels, train_labels, test_labels = load()
    model = train(train_pixels, train_labels)
    (HERE / "digits_float.tflite").write_bytes(convert(model))
    (HERE / "digits_int8.tflite").write_bytes(convert(model, real(train_pixels[:500])))
    (HERE / "labels.txt").write_text("".join(f"{name}\n" for name in NAMES))
    np.savez_compressed(HERE / "test_set.npz", x=real(test_pixels), y=test_labels)

    def first(name):
        return test_pixels[test_labels == NAMES.index(name)][0]

    for name in PICTURED:
        Image.fromarray(first(name)[..., 0]).save(HERE / f"{name}.png")
    np.save(HERE / "three.npy", real(first("three")))
    np.savetxt(HERE / "five.csv", real(first("five"))[..., 0], "%.4f", ",")


if __name__ == "__main__":
    main()
