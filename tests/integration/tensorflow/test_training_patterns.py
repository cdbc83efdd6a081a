"""Common training patterns. Each must have an exact peak, its layers, its steps and no false alarm."""

import threading

import numpy as np
import pytest

import gpumem_magic as gm
from gpumem_magic.trace.model import Category
from tests.support import keras_workloads as workloads
from tests.support.findings import get_alarm_causes
from tests.support.helpers import MIB, get_device_summary, get_profile
from tests.support.keras_workloads import get_memory_info, import_tensorflow
from tests.support.tensorflow_results import get_requested_bytes_by_layer, sum_layer_bytes

KERNEL_BYTES, LAYER_BYTES = 4 * 1024 * 2048, 4 * 1025 * 2048  # of Dense(2048) on 1024 inputs


def assert_recording_is_accurate(recording, *, step_count, layer_prefix):
    """Call directly after the recording, because it reads the allocator's peak."""
    summary, peak_bytes = get_device_summary(recording), get_memory_info()["peak"]
    assert (get_profile(recording).peak.allocated_bytes, summary["steps"]) == (peak_bytes, step_count)
    assert get_alarm_causes(recording.summary()["findings"]) == []
    bytes_by_layer, input_bytes = summary["at_peak"]["by_layer"], summary["at_peak"]["by_category"].get("inputs", 0)
    assert sum_layer_bytes(bytes_by_layer, layer_prefix) >= 0.8 * (peak_bytes - input_bytes), bytes_by_layer


def compute_gradients(model, weights, x):
    tf = import_tensorflow()
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x)))
    return tape.gradient(loss, weights)


def test_frozen_base_has_no_optimizer_state(tf_gpu):
    @tf_gpu.run
    def slot_bytes():
        import keras

        base = keras.applications.MobileNet((64, 64, 3), 0.25, weights=None, include_top=False, pooling="avg")
        base.trainable = False
        head = keras.layers.Dense(workloads.CLASS_COUNT, name="head")
        model = keras.Sequential([keras.Input((64, 64, 3)), base, head])
        train, _ = workloads.make_trainer(keras, model, 32, "fit")
        with gm.record() as recording:
            train(3)
        assert_recording_is_accurate(recording, step_count=3, layer_prefix="model.mobilenet")
        return get_requested_bytes_by_layer(recording, Category.OPTIMIZER)

    assert {name: size for name, size in slot_bytes.items() if size > 1024} == {"model.head": 2 * 4 * 257 * 10}


def test_keras_accumulators_are_gradients_with_loss_scaling(tf_gpu):
    @tf_gpu.run
    def sizes_bytes():
        import keras

        keras.mixed_precision.set_global_policy("mixed_float16")
        model, _ = workloads.build_dense(keras)
        model.compile(keras.optimizers.Adam(gradient_accumulation_steps=2), "mse", jit_compile=False)
        with gm.record() as recording:
            model.fit(*workloads.make_batch(model, 4 * 512), batch_size=512, verbose=0)
        assert_recording_is_accurate(recording, step_count=4, layer_prefix="model.")
        categories = (Category.GRADIENTS, Category.OPTIMIZER)
        return [get_requested_bytes_by_layer(recording, category)["model.inner.wider"] for category in categories]

    assert sizes_bytes == [LAYER_BYTES, 2 * LAYER_BYTES]


@pytest.mark.parametrize("is_graph", [False, True])
def test_custom_accumulators_are_gradients(tf_gpu, is_graph):
    @tf_gpu.run
    def sizes_bytes():
        import keras

        tf, (model, _), optimizer = import_tensorflow(), workloads.build_dense(keras), keras.optimizers.Adam()
        weights, decorate = model.trainable_variables, tf.function if is_graph else lambda function: function
        accumulators = [tf.Variable(tf.zeros(weight.shape)) for weight in weights]

        @decorate
        def accumulate_gradients(x):
            for accumulator, gradient in zip(accumulators, compute_gradients(model, weights, x), strict=True):
                accumulator.assign_add(gradient)

        @decorate
        def apply_gradients():
            optimizer.apply([accumulator.value() for accumulator in accumulators], weights)

        with gm.record() as recording:
            for _ in range(3):
                accumulate_gradients(tf.zeros((512, 128)))
                accumulate_gradients(tf.zeros((512, 128)))
                apply_gradients()
        assert_recording_is_accurate(recording, step_count=3, layer_prefix="model.")
        categories = (Category.PARAMETERS, Category.GRADIENTS, Category.OPTIMIZER)
        return [get_requested_bytes_by_layer(recording, category)["model.inner.wider"] for category in categories]

    assert sizes_bytes == [LAYER_BYTES, LAYER_BYTES, 2 * LAYER_BYTES]


def test_session_accumulators_are_not_slots(tf_gpu):
    @tf_gpu.run
    def result():
        v1 = import_tensorflow().compat.v1
        v1.disable_eager_execution()
        weight = v1.get_variable("net/kernel", (1024, 2048))
        accumulator = v1.get_variable("net/kernel/sum", weight.shape, trainable=False)
        add_op = accumulator.assign_add(v1.gradients(v1.square(v1.ones((8, 1024)) @ weight), weight)[0] / 2).op
        apply_op = v1.train.AdamOptimizer().apply_gradients([(accumulator, weight)])
        with v1.Session() as session, gm.record() as recording:
            for op in [v1.global_variables_initializer(), *[add_op, add_op, apply_op] * 3]:
                session.run(op)
        categories = (Category.GRADIENTS, Category.OPTIMIZER)
        sizes_bytes = [get_requested_bytes_by_layer(recording, category)["net"] for category in categories]
        return get_device_summary(recording)["steps"], sizes_bytes

    assert result == (3, [KERNEL_BYTES, 2 * KERNEL_BYTES])


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_gan_optimizers_share_one_step(tf_gpu, run_eagerly):
    @tf_gpu.run
    def slot_bytes():
        import keras

        class Gan(keras.Model):
            def __init__(self):
                super().__init__(name="gan")
                self.networks = [keras.layers.Dense(1024, name="generator"), keras.layers.Dense(2048, name="critic")]
                self.optimizers = [keras.optimizers.Adam() for _ in self.networks]

            def call(self, noise):
                return self.networks[1](self.networks[0](noise))

            def train_step(self, noise):
                for network, optimizer in zip(self.networks, self.optimizers, strict=True):
                    weights = network.trainable_variables
                    optimizer.apply(compute_gradients(self, weights, noise), weights)
                return {}

        gan = Gan()
        gan(np.zeros((1, 128), "float32"))
        gan.compile(jit_compile=False, run_eagerly=run_eagerly)
        with gm.record() as recording:
            gan.fit(np.zeros((4 * 512, 128), "float32"), batch_size=512, verbose=0)
        assert_recording_is_accurate(recording, step_count=4, layer_prefix="gan.")
        return get_requested_bytes_by_layer(recording, Category.OPTIMIZER)

    assert (slot_bytes["gan.generator"], slot_bytes["gan.critic"]) == (2 * 4 * 129 * 1024, 2 * LAYER_BYTES)


def test_recomputed_blocks_are_named_after_their_list(tf_gpu):
    def check_recording():
        import keras

        tf = import_tensorflow()
        blocks = [keras.Sequential([keras.Input((512,)), keras.layers.Dense(512, "relu")]) for _ in range(3)]

        def forward(x):
            for block in blocks:
                x = tf.recompute_grad(block)(x)
            return x

        with gm.record() as recording:
            for _ in range(3):
                compute_gradients(forward, [block.weights[0].value for block in blocks], tf.zeros((4096, 512)))
        assert_recording_is_accurate(recording, step_count=3, layer_prefix="blocks.")

    tf_gpu.run(check_recording)


def test_predictions_are_not_inputs(tf_gpu):
    @tf_gpu.run
    def largest_input_bytes():
        import keras

        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(512)])
        with gm.record() as recording:
            model.predict(np.zeros((1024, 8), "float32"), batch_size=512, verbose=0)
        blocks = get_profile(recording).device.allocations
        return blocks.size_bytes[blocks.category == Category.INPUTS].max()

    assert largest_input_bytes < MIB / 4


def test_fit_is_tracked_during_other_threads_inference(tf_gpu):
    def check_recording():
        import keras

        has_entered, may_return = threading.Event(), threading.Event()

        class BlockingLayer(keras.layers.Dense):
            def call(self, x):
                has_entered.set()
                may_return.wait()
                return super().call(x)

        model, _ = workloads.build_dense(keras)
        train, _ = workloads.make_trainer(keras, model, 512, "fit")
        inference_thread = threading.Thread(target=BlockingLayer(4), args=(np.zeros((1, 4), "float32"),))
        with gm.record() as recording:
            inference_thread.start()
            has_entered.wait()
            train(3)
            may_return.set()
            inference_thread.join()
            train(2)
        assert_recording_is_accurate(recording, step_count=5, layer_prefix="model.")

    tf_gpu.run(check_recording)


def test_current_model_of_sweep_has_variable_name(tf_gpu):
    @tf_gpu.run
    def result():
        import keras

        histories = []
        with gm.record() as recording:
            for _ in range(3):
                keras.backend.clear_session()
                model, _ = workloads.build_dense(keras)
                model.compile("sgd", "mse", jit_compile=False)
                histories.append(model.fit(*workloads.make_batch(model, 32), verbose=0))
        profile = get_profile(recording)
        blocks, root_names = profile.device.allocations, [layer.name.split(".")[0] for layer in profile.trace.layers]
        is_last_step = blocks.alloc_event >= profile.device.steps.start_event[-1]
        gradient_layers = blocks.layer[is_last_step & (blocks.category == Category.GRADIENTS)]
        return set(root_names), {root_names[layer] for layer in gradient_layers}

    root_names, gradient_root_names = result
    assert "histories" not in root_names
    assert gradient_root_names == {"model"}


def list_fit_causes(optimizer_options, *, jit_compile, batch_count, **fit_options):
    import keras

    layers = keras.layers
    hidden = [layers.Dense(1024, "relu"), layers.BatchNormalization(), layers.Dense(2048, "relu")]
    model = keras.Sequential([keras.Input((128,)), *hidden, layers.Dense(workloads.CLASS_COUNT)])
    model.compile(keras.optimizers.Adam(**optimizer_options), "mse", jit_compile=jit_compile)
    with gm.record() as recording:
        model.fit(*workloads.make_batch(model, batch_count * 512), batch_size=512, verbose=0, **fit_options)
    return [finding["cause"] for finding in recording.summary()["findings"]]


def test_validation_data_is_not_a_leak(tf_gpu):
    causes = tf_gpu.run(lambda: list_fit_causes({}, jit_compile=False, batch_count=8, epochs=2, validation_split=0.5))
    assert "leak" not in causes


def test_shifting_free_block_is_not_a_leak(tf_gpu):
    causes = tf_gpu.run(lambda: list_fit_causes({"gradient_accumulation_steps": 4}, jit_compile=True, batch_count=12))
    assert "leak" not in causes
