"""The TensorFlow backend. Its parts are imported on demand, because they need private APIs at import."""

import tensorflow as tf

from gpumem_magic.capture.backend import Backend, CaptureContext, Recorder
from gpumem_magic.capture.inspector import TensorInspector
from gpumem_magic.capture.limiter import MemoryLimiter

_NON_CUDA_WARNING = "TensorFlow's GPU is of another kind, such as Metal or ROCm. Only CUDA GPUs are recorded."


class TensorFlowBackend:
    name = "tensorflow"

    def start_recorder(self, context: CaptureContext) -> Recorder | None:
        if not tf.test.is_built_with_cuda() and tf.config.get_visible_devices("GPU"):
            context.warnings.add(_NON_CUDA_WARNING)
            return None
        from gpumem_magic.backends.tensorflow.recorder import TensorFlowRecorder

        return TensorFlowRecorder(context)

    def create_limiter(self) -> MemoryLimiter:
        """Whether there is a GPU is unknown until the runtime starts."""
        from gpumem_magic.backends.tensorflow.limiter import TensorFlowLimiter

        return TensorFlowLimiter(self.name)

    def create_inspector(self, *, on_host: bool) -> TensorInspector:
        from gpumem_magic.backends.tensorflow.inspector import TensorFlowInspector

        return TensorFlowInspector(self.name, on_host=on_host)


BACKEND: Backend = TensorFlowBackend()
