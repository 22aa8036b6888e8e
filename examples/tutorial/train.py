"""Trains the tutorial's network, and writes reader.keras and calibration.npy.

Needs TensorFlow, scikit-learn and Pillow, and examples/digits on PYTHONPATH.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers
from make_example import load, real

HERE = Path(__file__).parent


def network():
    return keras.Sequential(
        [
            layers.Input((8, 8, 1), name="pixels"),
            layers.UpSampling2D(4, name="enlarge"),
            layers.Conv2D(16, 3, padding="same", activation="relu", name="edges"),
            layers.DepthwiseConv2D(3, padding="same", activation="relu", name="strokes"),
            layers.MaxPool2D(4, name="shrink"),
            layers.Conv2D(
                16, 3, dilation_rate=2, padding="same", activation="relu", name="context"
            ),
            layers.MaxPool2D(name="pool"),
            layers.Flatten(name="flatten"),
            layers.Dense(10, activation="softmax", name="classes"),
        ],
        name="reader",
    )


pixels, _, labels, _ = load()
keras.utils.set_random_seed(0)
trained = network()
trained.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
trained.fit(real(pixels), labels, epochs=15, verbose=0)
without_optimizer = network()
without_optimizer.set_weights(trained.get_weights())
without_optimizer.save(HERE / "reader.keras")
np.save(HERE / "calibration.npy", pixels[:100])
