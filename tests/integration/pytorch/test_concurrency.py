"""Training threads and signal handlers during a recording."""

import signal
import sys
import threading
from contextlib import nullcontext, suppress

import pytest
import torch
from torch import nn

import gpumem_magic as gm
from gpumem_magic.capture.device_usage import measure_device_usage
from tests.support.helpers import get_device_summary


def create_model_and_optimizer():
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8)).cuda()
    return model, torch.optim.SGD(model.parameters(), 0.0)


def train_steps(model, optimizer, step_count, lock=None):
    for _ in range(step_count):
        loss = model(torch.zeros(32, 64, device="cuda")).sum()
        with lock or nullcontext():
            loss.backward()
            optimizer.step()
        with lock or nullcontext():
            optimizer.zero_grad()


def run_threads(thread_arguments):
    threads = [threading.Thread(target=train_steps, args=arguments) for arguments in thread_arguments]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("shares_model", [False, True])
def test_training_threads_have_exact_peak(gpu, shares_model):
    @gpu.run
    def peaks():
        pairs = [create_model_and_optimizer()] * 4 if shares_model else [create_model_and_optimizer() for _ in range(4)]
        lock = threading.Lock() if shares_model else None
        with gm.record() as recording:
            run_threads([(model, optimizer, 300, lock) for model, optimizer in pairs])
        return recording.summary()["devices"][0]["peak_allocated_bytes"], torch.cuda.max_memory_allocated()

    assert peaks[0] == peaks[1]


def test_worker_thread_gradients_keep_their_category(gpu):
    @gpu.run
    def sizes():
        model = nn.Linear(4096, 4096, bias=False).cuda()
        with gm.record() as recording:
            model(torch.zeros(1, 4096, device="cuda"))
            worker = threading.Thread(target=lambda: model(torch.zeros(1, 4096, device="cuda")).sum().backward())
            worker.start()
            worker.join()
            model.zero_grad()
        return get_device_summary(recording)["at_peak"]["by_category"]["gradients"], model.weight.nbytes

    assert sizes[0] == sizes[1]


def test_recordings_start_during_background_training(gpu):
    @gpu.run
    def is_alive():
        model, optimizer = create_model_and_optimizer()
        worker = threading.Thread(target=train_steps, args=(model, optimizer, sys.maxsize), daemon=True)
        worker.start()
        for _ in range(40):
            with gm.record():
                pass
            measure_device_usage({"model": model})
        return worker.is_alive()

    assert is_alive


@pytest.mark.parametrize("error_type", [TimeoutError, RuntimeError])
def test_signal_handler_exceptions_reach_user_code(gpu, error_type):
    @gpu.run
    def result():
        (model, optimizer), raised, swallowed_count = create_model_and_optimizer(), [], 0

        def raise_error(*_arguments):
            raised.append(True)
            raise error_type

        signal.signal(signal.SIGALRM, raise_error)
        with gm.record() as recording:
            for index in range(100):
                raised.clear()
                torch.set_grad_enabled(True)  # an exception inside PyTorch's optimizer can leave it disabled
                with suppress(error_type):
                    signal.setitimer(signal.ITIMER_REAL, 0.005 + index * 1e-4)
                    while not raised:
                        train_steps(model, optimizer, 1)
                    swallowed_count += 1
        return swallowed_count, recording.summary()["caveats"], signal.getsignal(signal.SIGALRM) is raise_error

    assert result == (0, [], True)
