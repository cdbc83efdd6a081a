from itertools import pairwise

from gpumem_magic.capture.sampling import CounterLog, DetailTrigger, SamplingSchedule
from gpumem_magic.trace.model import UNKNOWN_PEAK


def list_detailed_steps(step_count, before_step):
    schedule, detailed_steps = SamplingSchedule(), []
    schedule.event_count = 1_000_000
    for step in range(1, step_count + 1):
        before_step(schedule, step)
        schedule.step = step
        if schedule.needs_detail:
            detailed_steps.append(step)
    return detailed_steps


def test_only_initial_steps_are_detailed_by_default():
    assert list_detailed_steps(100, lambda *_: None) == list(range(1, 17))


def test_known_length_details_first_and_final_steps():
    steps = list_detailed_steps(200, lambda schedule, step: schedule.observe_batch(step - 1, 201 - step))
    assert steps == [*range(1, 9), 198, 199, 200]


def test_recurring_trigger_backs_off():
    steps = list_detailed_steps(5_000, lambda schedule, _: schedule.request_detail(DetailTrigger.OOM))
    gaps = [later - earlier for earlier, later in pairwise(steps) if later > earlier + 1]
    assert gaps == sorted(gaps)
    assert 900 < gaps[-1] <= 1_000


def test_much_larger_input_is_detailed():
    steps = list_detailed_steps(100, lambda schedule, step: schedule.observe_call(1, 200 if step == 50 else 100))
    assert steps[16:] == [50, 51, 52, 53]


def test_interval_peak_is_known_only_if_new():
    log = CounterLog()
    assert [log.append_row(0, 1, peak_bytes, 100, 5) for peak_bytes in (10, 10, 20)] == [True, False, True]
    assert log.drain_samples().peak_allocated_bytes.tolist() == [10, UNKNOWN_PEAK, 20]
    assert len(log.drain_samples()) == 0
