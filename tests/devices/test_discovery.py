import pytest

from harness.devices import discovery
from harness.devices.discovery import DeviceError, find_devices, parse_device_ids


@pytest.mark.parametrize(
    ("text", "ids"), [("0", (0,)), ("4-7", (4, 5, 6, 7)), ("0,2-4", (0, 2, 3, 4)), (" 3, 1 - 3 ", (3, 1, 2))]
)
def test_device_lists(text, ids):
    assert parse_device_ids(text) == ids


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no id"),
        ("0,", "no id"),
        ("-1", "no id"),
        ("cuda:0", "no id"),
        ("7-4", "backwards"),
        ("0-99999999", "above"),
    ],
)
def test_bad_device_lists(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_device_ids(text)


@pytest.mark.parametrize(
    ("soc", "target"), [("Ascend910B3", "a2a3"), ("Ascend910_9392", "a2a3"), ("Ascend950PR_9579", "a5")]
)
def test_cards_are_found_with_their_architecture(host, soc, target):
    host(cards=4, soc=soc)
    assert [str(card) for card in find_devices(target, (3, 1))] == [
        f"ascend:{index} ({soc}, {target})" for index in (3, 1)
    ]
    assert len(find_devices("npu")) == 4


@pytest.mark.parametrize(
    ("settings", "target", "ids", "words"),
    [
        ({"cards": 0}, "a2a3", None, "no Ascend card was found .the driver lists none.*set_env.sh"),
        ({"cards": 2}, "a2a3", (1, 2, 5), "there is no Ascend card 2, 5. This host has ascend:0"),
        ({"cards": 2}, "a5", None, "needs an a5 card.*Ascend910B3"),
        ({"cards": 1, "soc": "Ascend310P3"}, "a2a3", None, "needs an a2a3 card.*Ascend310P3"),
        ({"cards": 1, "soc": "Ascend910B"}, "a2a3", None, "needs an a2a3 card.*Ascend910B, unknown"),
        ({"init_status": 507899}, "a5", None, "aclInit returned 507899\nAscend code 507899: an internal error"),
        ({"crash": 1}, "npu", None, "ended its caller with status -6"),
        ({}, "cuda", None, "no CUDA GPU was found .cuInit returned 100"),
    ],
)
def test_an_absent_card_is_an_error_that_names_the_cause(host, settings, target, ids, words):
    host(**settings)
    with pytest.raises(DeviceError, match=words):
        find_devices(target, ids)


def test_a_driver_that_hangs_does_not_hang_the_run(host, monkeypatch):
    host(hang=1)
    monkeypatch.setattr(discovery, "DRIVER_TIMEOUT", 0.2)
    with pytest.raises(DeviceError, match="did not answer"):
        find_devices("a2a3")


@pytest.mark.parametrize("ending", ["crash_at_exit", "hang_at_exit"])
def test_the_driver_is_shut_down_and_its_answer_outlives_a_bad_exit(host, monkeypatch, tmp_path, ending):
    host(cards=2, finalized=tmp_path / "finalized", **{ending: 1})
    monkeypatch.setattr(discovery, "DRIVER_TIMEOUT", 2 if ending == "hang_at_exit" else 60)
    assert len(find_devices("a2a3")) == 2
    assert (tmp_path / "finalized").exists()


def test_a_card_has_one_lock_however_it_is_numbered(host, tmp_path, monkeypatch):
    for node in ("davinci4", "davinci10", "davinci6", "davinci_manager"):  # A container that was given three cards.
        (tmp_path / node).touch()
    host(cards=3)
    assert [card.lock_name for card in find_devices("a2a3")] == ["ascend-4", "ascend-6", "ascend-10"]
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2")
    host(cards=1)
    assert [(card.index, card.lock_name) for card in find_devices("a2a3")] == [(0, "ascend-10")]


def test_a_gpu_has_one_lock_however_it_is_numbered(host):
    host(gpus="8690")
    first, second = find_devices("cuda")
    assert (first.arch, second.arch) == ("sm86", "sm90")
    host(gpus="90")
    assert find_devices("cuda")[0].lock_name == second.lock_name != first.lock_name


def test_the_host_is_locked_only_when_cpu_has_ids():
    assert [device.lock_name for device in find_devices("cpu")] == [None]
    assert [device.lock_name for device in find_devices("a2a3sim", (0, 1))] == [None]
    assert [device.lock_name for device in find_devices("cpu", (0, 3))] == ["cpu-0", "cpu-3"]


def test_codes_are_explained_once_each_and_other_numbers_are_not():
    words = discovery.explain_codes("sync failed: 507018, then rtMalloc rc=507899, again 507018.")
    assert [line.partition(":")[0] for line in words.splitlines()] == ["Ascend code 507018", "Ascend code 507899"]
    assert not discovery.explain_codes("0.507018 15070181 0x507018 507018.5 123456")
    assert not discovery.explain_codes("IndexError: index 507018 is out of range", named_only=True)
    assert discovery.explain_codes("run failed with code 507018", named_only=True)
