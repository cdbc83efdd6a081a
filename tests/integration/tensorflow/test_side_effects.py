"""Recording does not change TensorFlow's results, allocations or global state."""

import copy
import gc
import itertools
import os
import pickle
import signal
import sys
import tempfile
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gpumem_magic as gm
from gpumem_magic.capture.line_tracer import LineTracer
from tests.support import keras_workloads as workloads
from tests.support.helpers import MIB, get_device_summary
from tests.support.keras_workloads import allocate_chunk, get_memory_info, import_tensorflow

BACKEND_DIRECTORY = str(Path("backends", "tensorflow"))
CAPTURE_PACKAGES = ("gpumem_magic.backends", "gpumem_magic.builder", "gpumem_magic.capture")
# These can run as finalizers, whose exceptions Python discards.
FINALIZER_NAMES = ("record_deletion", "<lambda>", "<genexpr>")


def get_global_state():
    """Return everything that a recording changes while it runs."""
    import keras
    from tensorflow.python.eager import context, imperative_grad
    from tensorflow.python.profiler.internal import _pywrap_profiler

    tf = import_tensorflow()
    owners = [keras.Layer, keras.Model, keras.Loss, keras.callbacks.CallbackList, context.Context, imperative_grad]
    owners += [_pywrap_profiler, tf.errors.ResourceExhaustedError, tf.compat.v1.Session.__base__]
    return (
        [dict(vars(owner)) for owner in [*owners, type(tf.Variable(0.0))]],
        dict(os.environ),
        threading.active_count(),
        sys.gettrace(),
        signal.getsignal(signal.SIGINT),
        list(Path(tempfile.gettempdir()).glob("gpumem*")),
    )


def count_capture_objects():
    gc.collect()
    module_names = (str(type(value).__module__) for value in gc.get_objects())
    return Counter(name for name in module_names if name.startswith(CAPTURE_PACKAGES))


def test_recording_does_not_start_runtime(gpu):
    @gpu.with_standin(gpus=2, name="First,Second").run
    def result():
        gm.limit("8 GiB")
        with gm.record() as recording:
            tf = import_tensorflow()
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        (device,) = tf.config.list_physical_devices("GPU")
        tf.config.experimental.set_memory_growth(device, True)  # raises if the runtime has started
        return recording.summary(), tf.config.experimental.get_device_details(device)["device_name"]

    summary, device_name = result
    assert (summary["devices"], summary["caveats"], device_name) == ([], [], "Second")


def test_trained_weights_are_bit_identical(tf_gpu):
    def train_weights():
        import keras

        keras.utils.set_random_seed(1)
        model, _ = workloads.build_dense(keras)
        model.layers[0].bias.assign(np.ones(1024))
        model.layers[-1].bias.assign(np.ones(10))
        for mode in ("fit", "eager", "function"):
            workloads.make_trainer(keras, model, 8, mode)[0](2)
        return [weight.tobytes() for weight in model.get_weights()]

    @tf_gpu.without_gpu().run
    def result():
        with gm.record():
            recorded_weights = train_weights()
        return recorded_weights, train_weights()

    recorded_weights, expected_weights = result
    assert recorded_weights == expected_weights


def test_training_and_saving_allocate_identically(tf_gpu, tmp_path):
    def measure_memory(create_context):
        import keras

        model, _ = workloads.build_dense(keras)
        train, memory_infos = workloads.make_trainer(keras, model, 512, "eager")[0], []
        with create_context():
            for _ in range(20):  # more than the initial detailed steps
                train(1)
                memory_infos.append(get_memory_info())
            model.save(tmp_path / "model.keras")
            clones = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
            clones.append(keras.saving.load_model(tmp_path / "model.keras"))
            memory_infos.append(get_memory_info())
        return memory_infos, [clone.count_params() for clone in clones]

    assert tf_gpu.run(lambda: measure_memory(gm.record)) == tf_gpu.run(lambda: measure_memory(nullcontext))


def test_repeated_and_interrupted_recordings_leak_nothing(tf_gpu, tmp_path):
    def record_steps(trainers, interrupt_at_call=0):
        """Return the number of calls into the backend, which are counted only if `interrupt_at_call` is not 0."""
        call_counter = itertools.count(1)

        def profile_call(frame, event, _argument):
            code = frame.f_code
            is_backend_call = BACKEND_DIRECTORY in code.co_filename and code.co_name not in FINALIZER_NAMES
            if event == "call" and is_backend_call and next(call_counter) == interrupt_at_call:
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(profile_call if interrupt_at_call else None)
        try:
            with gm.record() as recording:
                for train in trainers:
                    train(1)
        finally:
            sys.setprofile(None)
        assert get_device_summary(recording)["steps"] == 2
        return next(call_counter)

    def check_recordings():
        import keras

        tempfile.tempdir = str(tmp_path)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(workloads.CLASS_COUNT)])
        trainers = [workloads.make_trainer(keras, model, 8, mode)[0] for mode in ("eager", "function")]
        record_steps(trainers)
        expected_state, expected_objects = get_global_state(), count_capture_objects()
        call_count = record_steps(trainers, interrupt_at_call=-1)
        for call_index in np.geomspace(1, 0.8 * call_count, 25, dtype=int):
            with pytest.raises(KeyboardInterrupt):
                record_steps(trainers, call_index)
            assert get_global_state() == expected_state, call_index
        for _ in range(25):
            record_steps(trainers)
        assert (get_global_state(), count_capture_objects()) == (expected_state, expected_objects)

    tf_gpu.run(check_recordings)


@pytest.fixture(scope="module")
def deleted_model_run(tf_gpu, tmp_path_factory):
    """One recorded step, after which the cell deletes its model."""
    directory = tmp_path_factory.mktemp("deleted_model")

    @tf_gpu.with_variables(TMPDIR=str(directory)).run
    def result():
        import keras

        tf, tempfile.tempdir = import_tensorflow(), str(directory)
        model, batch_size = workloads.build_dense(keras)
        train, optimizer = workloads.make_trainer(keras, model, batch_size, "eager")
        train(1)
        peak_bytes, expected_state, model_reference = get_memory_info()["peak"], get_global_state(), weakref.ref(model)
        with (directory / "log").open("w") as log:
            os.dup2(log.fileno(), 2)
            with gm.record() as recording:
                train(1)
                del model, train, optimizer
                gc.collect()
                is_model_collected = model_reference() is None
        tf.profiler.experimental.start(str(directory / "profile"))  # raises if the recording's profiler still runs
        return SimpleNamespace(
            is_state_restored=get_global_state() == expected_state,
            is_model_collected=is_model_collected,
            stderr_lines=(directory / "log").read_text().splitlines(),
            end_bytes=get_device_summary(recording)["end_allocated_bytes"],
            peak_bytes=peak_bytes,
        )

    return result


def test_global_state_is_restored(deleted_model_run):
    assert deleted_model_run.is_state_restored


def test_model_is_not_kept_alive(deleted_model_run):
    assert deleted_model_run.is_model_collected
    assert deleted_model_run.end_bytes < MIB < deleted_model_run.peak_bytes


def test_nothing_is_written_to_stderr(deleted_model_run):
    """The first line, if any, is from the profiler that the test starts afterwards."""
    assert all("Profiler session init" in line for line in deleted_model_run.stderr_lines[:1])


def test_nested_recording_has_only_its_own_events(tf_gpu):
    @tf_gpu.run
    def peaks_mib():
        with gm.record() as outer:
            allocate_chunk(64)
            with gm.record() as inner:
                allocate_chunk(16)
        return [get_device_summary(recording)["peak_allocated_bytes"] // MIB for recording in (outer, inner)]

    assert peaks_mib == [64, 16]


def test_removing_line_listener_keeps_other_backends():
    """TensorFlow removes its listener in counters-only steps, while PyTorch's estimator still needs one."""
    tracer, traced_lines, tensorflow_stack, pytorch_stack = LineTracer(), [], ExitStack(), ExitStack()
    outer_trace_function = sys.gettrace()
    sys.settrace(None)
    with pytorch_stack:
        pytorch_stack.callback(sys.settrace, outer_trace_function)
        tracer.add_listener(lambda _locations: True, tensorflow_stack)
        tracer.add_listener(lambda locations: traced_lines.append(locations[-1]) or True, pytorch_stack)
        tensorflow_stack.close()
        slow_line_number = (sum(range(100_000)), sys._getframe().f_lineno)[1]
    assert (__file__, slow_line_number) in traced_lines
    assert not tracer.is_active
