"""Quantises reader.keras to int8, and writes reader.tflite into the current folder."""

from pathlib import Path

import numpy as np
import tensorflow as tf

HERE = Path(__file__).parent
pictures = np.load(HERE / "calibration.npy").astype(np.float32) / 255

converter = tf.lite.TFLiteConverter.from_keras_model(
    tf.keras.models.load_model(HERE / "reader.keras")
)
converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: ([picture[np.newaxis]] for picture in pictures)
converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
converter.inference_input_type = converter.inference_output_type = tf.int8
Path("reader.tflite").write_bytes(converter.convert())
