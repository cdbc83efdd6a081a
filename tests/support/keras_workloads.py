"""Keras models and training loops. TensorFlow is imported inside the job, as a user's cell would."""

import importlib

import numpy as np

CLASS_COUNT = 10


def build_dense(keras, batch_size=4096):
    layers = keras.layers
    hidden = [layers.Dense(1024, "relu", name="wide"), layers.LayerNormalization(), layers.Dropout(0.1)]
    inner = keras.Sequential([layers.Dense(2048, "relu", name="wider")], name="inner")
    return keras.Sequential([keras.Input((128,)), *hidden, inner, layers.Dense(CLASS_COUNT)]), batch_size


def build_convolutional(keras, batch_size=64):
    layers = keras.layers
    first = [layers.Conv2D(32, 3, activation="relu"), layers.BatchNormalization(), layers.MaxPool2D()]
    second = [layers.Conv2D(64, 3, activation="relu"), layers.Flatten(), layers.Dense(CLASS_COUNT)]
    return keras.Sequential([keras.Input((64, 64, 3)), *first, *second]), batch_size


def build_attention(keras, batch_size=32):
    layers = keras.layers
    x = tokens = keras.Input((256, 64))
    x = layers.LayerNormalization(epsilon=1e-6)(x + layers.MultiHeadAttention(4, 32)(x, x))
    x = layers.Dense(64)(layers.Dense(256, "gelu")(x))
    return keras.Model(tokens, layers.Dense(CLASS_COUNT)(layers.GlobalAveragePooling1D()(x))), batch_size


def make_batch(model, batch_size):
    return np.zeros((batch_size, *model.input_shape[1:]), "float32"), np.zeros((batch_size, CLASS_COUNT), "float32")


def make_trainer(keras, model, batch_size, mode):
    """Return a function that trains for a given number of steps, and its optimizer."""
    tf, optimizer, (x, y) = import_tensorflow(), keras.optimizers.Adam(), make_batch(model, batch_size)
    if mode in ("fit", "xla"):
        model.compile(optimizer, "mse", jit_compile=mode == "xla")
        batches = tf.data.Dataset.from_tensors((x, y))
        return lambda steps, **options: model.fit(batches.repeat(steps), verbose=0, shuffle=False, **options), optimizer

    def step(inputs, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(inputs, training=True) - targets))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    run = tf.function(step) if mode == "function" else step

    def train(steps):
        for _ in range(steps):
            run(tf.constant(x), tf.constant(y))

    return train, optimizer


def import_tensorflow(*, disable_oom_retry=False):
    """With `disable_oom_retry`, an allocation fails immediately instead of after ten seconds."""
    tf = importlib.import_module("tensorflow")
    if disable_oom_retry:
        from tensorflow.python.eager import context

        config = context.context()._config = tf.compat.v1.ConfigProto()
        config.gpu_options.experimental.disallow_retry_on_allocation_failure = True
    return tf


def allocate_chunk(mib):
    return import_tensorflow().raw_ops.Empty(shape=[int(mib * 1024), 256], dtype="float32")


def get_memory_info(device="GPU:0"):
    return import_tensorflow().config.experimental.get_memory_info(device)
