"""The stand-in serves both frameworks from one memory accounting, with one set of options."""

import numpy as np
import pynvml
import pytest
import torch

import gpumem_magic as gm
from tests.standin.build import find_tensorflow_symbol_directory
from tests.support.helpers import GIB, MIB, allocate_mib
from tests.support.keras_workloads import import_tensorflow

pytestmark = pytest.mark.skipif(
    not find_tensorflow_symbol_directory(), reason="TensorFlow's CUDA build is not installed"
)


def get_used_bytes(gpu_index):
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(gpu_index), pynvml.nvmlMemory_v2).used


def test_pytorch_sees_tensorflow_pool_and_other_processes(tf_gpu):
    machine = tf_gpu.with_standin(gpus=2, memory="4G,8G", other="0,1G", name="Small,Large")

    @machine.with_variables(CUDA_VISIBLE_DEVICES="1").run
    def outcome():
        import tensorflow as tf

        (device,) = tf.config.list_physical_devices("GPU")
        tensor = tf.Variable(np.arange(4, dtype="float32"))
        with gm.record() as recording:
            allocate_mib(100)
        at_peak = recording.summary()["devices"][0]["at_peak"]
        name = tf.config.experimental.get_device_details(device)["device_name"]
        return name, tensor.numpy().tolist(), get_used_bytes(0), at_peak["other_processes_bytes"], at_peak["free_bytes"]

    # On a GPU of compute capability 8, TensorFlow leaves 1536 MiB free.
    assert outcome == ("Large", [0, 1, 2, 3], 0, GIB, (1536 - 100) * MIB)


def test_growing_pool_runs_out_of_memory_beside_pytorch(tf_gpu):
    @tf_gpu.with_standin(refuse_beyond="1G").with_variables(TF_FORCE_GPU_ALLOW_GROWTH="true").run
    def outcome():
        tensor = allocate_mib(600)
        tf = import_tensorflow(disable_oom_retry=True)
        tf.zeros(200 * MIB // 4)
        with pytest.raises(tf.errors.ResourceExhaustedError, match="GPU_0_bfc"):
            tf.zeros(600 * MIB // 4)
        del tensor
        torch.cuda.empty_cache()
        tf.zeros(600 * MIB // 4)
        return tf.config.experimental.get_memory_info("GPU:0")["peak"]

    assert 600 * MIB <= outcome < GIB


@pytest.mark.parametrize("uses_xla", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_keras_trains_on_gpu_allocator(tf_gpu, uses_xla):
    @tf_gpu.with_standin().run
    def sizes():
        import keras
        import tensorflow as tf

        layers = [keras.layers.Conv2D(64, 3), keras.layers.Flatten(), keras.layers.Dense(128)]
        model = keras.Sequential([keras.Input((16, 16, 3)), *layers])
        model.compile("adam", "mse", jit_compile=uses_xla)
        model.fit(np.zeros((64, 16, 16, 3), "float32"), np.zeros((64, 128), "float32"), verbose=0)
        return tf.config.experimental.get_memory_info("GPU:0")["current"], 4 * model.count_params()

    allocated_bytes, weight_bytes = sizes
    assert allocated_bytes >= 3 * weight_bytes  # Adam has two slots for each weight
