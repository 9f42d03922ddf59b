from types import SimpleNamespace

import pytest
from filelock import Timeout

from harness import DataType, TensorSpec
from harness.plugin import memory


@pytest.fixture(autouse=True)
def small_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_machine_memory", lambda: 1 << 20)
    monkeypatch.setattr(memory.tempfile, "gettempdir", lambda: tmp_path)


def turn(kibibytes, workers=2):
    config = SimpleNamespace(workerinput={"workercount": workers}) if workers else SimpleNamespace()
    return memory.turn(config, [TensorSpec("x", [kibibytes, 256], DataType.FP32)])


def test_large_cases_take_turns_and_small_ones_do_not_wait():
    with turn(65):
        with pytest.raises(Timeout):
            turn(65).acquire(timeout=0)
        assert not hasattr(turn(64), "acquire")
        assert not hasattr(turn(65, workers=None), "acquire")
    with turn(65).acquire(timeout=0) as lock:
        assert lock.is_locked
