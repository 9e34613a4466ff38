import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparsetile import use_backend
from sparsetile.runtime import backends
from sparsetile.runtime.backends import OtherDevice, forced_backend

REFUSALS = {
    "hopper": lambda size: "odd sizes" if size % 2 else "large sizes" if size > 10 else print,
    "torch": lambda size: "huge sizes" if size > 100 else print,
}


def choose(*arguments):
    return backends.choose(*arguments)[0]


@pytest.fixture(autouse=True)
def _nothing_reported_yet(monkeypatch):
    monkeypatch.setattr(backends, "_reported", set())


def test_the_fastest_back_end_that_takes_the_call_is_chosen():
    assert [choose("op", REFUSALS, size, "") for size in (2, 3, 12)] == ["hopper", "torch", "torch"]
    with pytest.raises(ValueError, match="op: no back end supports huge sizes"):
        choose("op", REFUSALS, 102, "")


def test_a_forced_back_end_runs_or_raises_unless_the_operation_lacks_it():
    assert choose("op", REFUSALS, 2, "torch") == "torch"
    assert choose("op", REFUSALS, 2, "portable") == "hopper"
    with pytest.raises(ValueError, match="op: the hopper back end was forced, but does not support odd sizes"):
        choose("op", REFUSALS, 3, "hopper")


def test_the_reason_names_only_what_another_call_on_the_device_could_avoid():
    reasons = [backends.choose("op", REFUSALS, *call)[2] for call in ((2, ""), (3, ""), (2, "torch"), (2, "hopper"))]
    assert reasons == [None, "hopper does not support odd sizes", "torch was forced", None]
    elsewhere = REFUSALS | {"hopper": lambda size: OtherDevice("cpu tensors")}
    assert backends.choose("op", elsewhere, 2, "")[::2] == ("torch", None)


def test_each_reason_is_logged_once_even_if_logging_starts_late(caplog):
    with caplog.at_level(logging.WARNING, "sparsetile"):
        choose("op", REFUSALS, 3, "")
    with caplog.at_level(logging.INFO, "sparsetile"):
        for size in (2, 3, 5, 12, 3, 14):
            choose("op", REFUSALS, size, "")
    assert caplog.record_tuples == [
        ("sparsetile", logging.INFO, f"op: passed over the hopper back end, which does not support {feature} sizes")
        for feature in ("odd", "large")
    ]


def test_use_backend_nests_beats_the_variable_and_ends_on_an_error(monkeypatch):
    assert forced_backend() == ""
    monkeypatch.setenv("SPARSETILE_BACKEND", "hopper")
    with use_backend("torch"):
        with pytest.raises(KeyError), use_backend("portable"):
            assert forced_backend() == "portable"
            raise KeyError
        assert forced_backend() == "torch"
    assert forced_backend() == "hopper"
    monkeypatch.setenv("SPARSETILE_BACKEND", "")
    assert forced_backend() == ""


def test_use_backend_holds_in_its_own_thread_only():
    with use_backend("torch"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(forced_backend).result() == ""


def test_an_unknown_name_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="must be one of hopper, portable, torch; got 'cuda'"), use_backend("cuda"):
        pass
    assert forced_backend() == ""
    monkeypatch.setenv("SPARSETILE_BACKEND", "Torch")
    with pytest.raises(ValueError, match=r"SPARSETILE_BACKEND must be one of .* got 'Torch'"):
        forced_backend()
