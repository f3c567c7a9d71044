"""The CPU back end's threads wait for no one who has no work."""

import ctypes
import threading

import pytest

from sparseloader.kernels.cpu import compiler, threads


@pytest.fixture
def helpers():
    made = threads.Threads(compiler._compile)
    made._team = None
    return made


def run(pool, function, n_threads):
    entry = threads.Entry(lambda _: function())
    pool.run(ctypes.cast(entry, ctypes.c_void_p).value, 0, n_threads)


def test_a_helper_joins_and_the_caller_waits_for_its_work(helpers):
    caller, joined, finished = threading.get_ident(), threading.Event(), []

    def job():
        if threading.get_ident() == caller:
            joined.wait(0.05)
        else:
            joined.set()
            threading.Event().wait(0.1)
            finished.append(True)

    for _ in range(2 * threads._LONGEST_REST):  # on a busy machine it may miss some jobs
        run(helpers, job, 2)
        if joined.is_set():
            break
    assert finished == [True]


def test_a_helper_that_never_gets_to_run_holds_nobody_up(helpers, monkeypatch):
    monkeypatch.setattr(threads._Board, "_seat_helper", lambda board: True)  # seated, not started
    calls = []
    for _ in range(3):
        run(helpers, lambda: calls.append(threading.get_ident()), 4)
    assert calls == [threading.get_ident()] * 3


def test_a_long_wait_puts_the_team_aside_for_a_while(monkeypatch):
    pool, now, used = threads.Threads(compiler._compile), [0.0], []
    if pool._team is None:
        pytest.skip("this torch has no OpenMP")
    waits = iter([1e-5, 4e-3, 1e-5])
    monkeypatch.setattr(threads.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(
        threads._Board, "run_on_team", lambda *_: used.append("team") or next(waits)
    )
    monkeypatch.setattr(threads._Board, "run_with_helpers", lambda *_: used.append("helpers"))
    for now[0] in (0.0, 0.1, 0.2, 1.0, 9.0):
        pool.run(0, 0, 2)
    assert used == ["team", "team", "helpers", "helpers", "team"]


def test_a_team_that_has_worked_well_is_excused_a_rare_wait(monkeypatch):
    pool, now, waits = threads.Threads(compiler._compile), [0.0], [0.0] * 9 + [4e-3] + [8e-3] * 9
    if pool._team is None:
        pytest.skip("this torch has no OpenMP")

    def run_on_team(*_):
        now[0] += 5e-3 + waits[0]
        return waits.pop(0)

    monkeypatch.setattr(threads.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(threads._Board, "run_on_team", run_on_team)
    for _ in range(10):
        pool.run(0, 0, 2)
    assert pool._team_paused_until == 0
    for _ in range(2):
        pool.run(0, 0, 2)
    assert pool._team_paused_until > now[0]


def test_the_wait_for_the_team_is_measured():
    pool, caller = threads.Threads(compiler._compile), threading.get_ident()
    if pool._team is None:
        pytest.skip("this torch has no OpenMP")
    run(pool, lambda: threading.get_ident() == caller or threading.Event().wait(0.2), 2)
    assert pool._team_paused_until > 0
