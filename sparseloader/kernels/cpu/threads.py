"""Running one C function on several threads, on a quiet machine or a busy one.

While the cores are free, the threads are torch's own OpenMP team. They are awake between a
model's operations, and a second pool would compete with them. But OpenMP waits for every thread,
even one that got no work, and beside another program that means waiting out its time slice. So
each wait is timed, and a long one puts the team aside for far longer.

Meanwhile, after a fork, and where torch has no OpenMP, helpers of our own stand in. The caller
posts a job on a board and starts on it at once. A helper that gets to run in time joins in. When
the work runs out, the caller closes the job, and waits only for those that joined. Between jobs a
helper yields its core, so that the system has little cause to stop it in the middle of one, and it
soon goes to sleep. One that misses a job, or wakes on the caller's core, has no core of its own and
rests for a while. Helpers are bare system threads that never take the GIL.

Either way a job is one call without the GIL, so Ctrl-C can't leave a thread writing to memory
that the caller has freed.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from numba import types

from ..torch_private import openmp_team
from .intrinsics import (
    Pointer,
    address,
    advance,
    atomic_add,
    atomic_read,
    atomic_swap,
    call_address,
)
from .numbers import inlined

#: Under this many bytes touched, waking other threads costs more than it saves.
_PARALLEL_BYTES = 1 << 17
#: Seconds in which a sleeping thread should wake, and the longest that the team is put aside.
_FAIR_WAIT, _LONGEST_PAUSE = 500e-6, 20.0
_PAUSE_FOR_A_WAIT = 500
#: Helpers must share cores with the team's threads, which spin after each of torch's operations.
#: So this share of the team's working time excuses later waits, up to so many seconds.
_CREDIT_SHARE, _MOST_CREDIT = 0.25, 0.03
_MAX_HELPERS = 1023
#: How often an idle helper yields before it sleeps. That spans the Python between two batches.
_YIELDS = 200
#: The most jobs that a helper sleeps through after it has missed one.
_LONGEST_REST = 255
#: Jobs that start this many seconds apart are worth waking even a resting helper for.
_SELDOM = 5e-3
#: How often the caller looks for a helper's last rows before it yields. That is some 50 µs.
_SPINS = 100_000

# A board is an array of int64. `_STATE` counts the helpers inside the job in its low bits. Above
# them is a serial number, odd while the job is open. Each helper has a seat: its number, a
# lock to sleep on, whether it does, and the first job that it may be woken for.
_STATE, _FUNCTION, _ARGUMENT, _WANTED, _WAKES_ALL, _CALLERS_CORE = range(6)
_YIELD, _ACQUIRE, _RELEASE, _START_TEAM, _END_TEAM, _CLOCK, _CLOCK_ID, _GET_CORE = range(8, 16)
_TIMES, _SEATS = 16, 24
_NUMBER, _LOCK, _ASLEEP, _WAKES_FOR, _CORE, _SEAT = 0, 1, 2, 3, 4, 8
_SERIAL = 1 << 16

#: The signature of every function that threads run.
ENTRY = types.void(types.CPointer(types.int64))
Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _ThisThread(threading.local):
    alone = False


_this_thread = _ThisThread()


def threads_for(n_bytes: int) -> int:
    """How many threads a job that touches this much memory should run on."""
    return 1 if n_bytes < _PARALLEL_BYTES or _this_thread.alone else torch.get_num_threads()


def work_alone() -> None:
    """Keep the calling thread's kernels to itself, where the other cores are taken."""
    _this_thread.alone = True


class Threads:
    """Runs jobs. `compile` makes a C function of a kernel that takes one pointer."""

    def __init__(self, compile: Callable[[Any], Any]) -> None:
        self._compile = compile
        self._idle_boards: list[_Board] = []
        # A fork keeps OpenMP's record of its threads but not the threads, and the next job hangs.
        self._team = None if _is_a_fork() else openmp_team()
        self._team_paused_until = self._pause = self._credit = 0.0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._idle_boards, self._team = [], None

    def run(self, function: int, argument: int, n_threads: int) -> None:
        """Call ``function(argument)`` here, and on up to ``n_threads - 1`` other threads."""
        try:  # callers on several threads each get a board of their own
            board = self._idle_boards.pop()
        except IndexError:
            board = _Board(self._compile, self._team)
        try:
            start = time.monotonic()
            if self._team is None or start < self._team_paused_until:
                board.run_with_helpers(function, argument, n_threads)
            else:
                self._judge_team(start, board.run_on_team(function, argument, n_threads))
        finally:
            self._idle_boards.append(board)

    def _judge_team(self, start: float, waited: float) -> None:
        now = time.monotonic()
        earned = _CREDIT_SHARE * max(0, now - start - waited)
        credit = min(self._credit + earned, _MOST_CREDIT) - max(0, waited - _FAIR_WAIT)
        self._credit = max(0, credit)
        if credit < 0:
            pause = _PAUSE_FOR_A_WAIT * -credit
            if now < self._team_paused_until + self._pause:  # it is still as bad
                pause = max(pause, 2 * self._pause)
            self._pause = min(pause, _LONGEST_PAUSE)
            self._team_paused_until = now + self._pause


def _is_a_fork() -> bool:
    """Whether this process is a fork that has not called exec, where Linux tells."""
    try:
        with open("/proc/self/stat", "rb") as stat:
            flags = int(stat.read().rpartition(b")")[2].split()[6])
    except (OSError, ValueError, IndexError):
        return False
    return bool(flags & 0x40)  # PF_FORKNOEXEC


class _Board:
    def __init__(self, compile: Callable[[Any], Any], team: tuple[Any, Any] | None) -> None:
        code = [compile(function) for function in (_on_team, _post, _serve)]
        self._on_team, self._post = Entry(code[0].address), Entry(code[1].address)
        self._serve, self._seated, self._last_posted = code[2].address, 0, 0.0
        self._words = words = (ctypes.c_int64 * (_SEATS + _SEAT * _MAX_HELPERS))()
        words[_YIELD] = _address(_yield_function())
        words[_ACQUIRE] = _address(ctypes.pythonapi.PyThread_acquire_lock)
        words[_RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)
        if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "getcpu"):
            words[_GET_CORE] = _address(ctypes.CDLL(None).getcpu)
        if team is not None:
            words[_START_TEAM], words[_END_TEAM] = map(_address, team)
            words[_CLOCK] = _address(ctypes.CDLL(None).clock_gettime)
            words[_CLOCK_ID] = time.CLOCK_MONOTONIC
        # Helpers outlive the interpreter, so their board and their code must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((words, code)))

    def run_on_team(self, function: int, argument: int, n_threads: int) -> float:
        """Returns the seconds for which the caller waited."""
        self._words[_FUNCTION : _WANTED + 1] = [function, argument, n_threads]
        self._on_team(self._words)
        return self._words[_TIMES] * 1e-9

    def run_with_helpers(self, function: int, argument: int, n_threads: int) -> None:
        n_helpers = min(n_threads - 1, _MAX_HELPERS)
        while self._seated < n_helpers and self._seat_helper():
            self._seated += 1
        before, self._last_posted = self._last_posted, time.monotonic()
        n_helpers, wakes_all = min(n_helpers, self._seated), self._last_posted - before > _SELDOM
        self._words[_FUNCTION : _WAKES_ALL + 1] = [function, argument, n_helpers, wakes_all]
        self._post(self._words)

    def _seat_helper(self) -> bool:
        """Start one more, unless the system refuses."""
        seat, pointer = _SEATS + _SEAT * self._seated, ctypes.c_void_p
        lock = _python_function("PyThread_allocate_lock", pointer)()
        _python_function("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 0)
        self._words[seat + _NUMBER], self._words[seat + _LOCK] = self._seated, lock
        start = _python_function("PyThread_start_new_thread", ctypes.c_long, pointer, pointer)
        return start(self._serve, ctypes.addressof(self._words) + 8 * seat) != -1


def _python_function(name: str, *signature: Any) -> Any:
    """One of CPython's own thread functions, which are the same on every system."""
    return ctypes.PYFUNCTYPE(*signature)((name, ctypes.pythonapi))


def _yield_function() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@inlined
def _nanoseconds(board: Pointer) -> int:
    call_address(board[_CLOCK], board[_CLOCK_ID], address(advance(board, _TIMES)), 0)
    return board[_TIMES] * 1_000_000_000 + board[_TIMES + 1]


@inlined
def _on_team(board: Pointer) -> None:
    asked = _nanoseconds(board)
    call_address(board[_START_TEAM], board[_FUNCTION], board[_ARGUMENT], board[_WANTED])
    started = _nanoseconds(board)
    call_address(board[_FUNCTION], board[_ARGUMENT], 0, 0)
    finished = _nanoseconds(board)
    call_address(board[_END_TEAM], 0, 0, 0)
    # Others may finish their last rows a little later, which in a long job is no sign of trouble.
    late = max(0, _nanoseconds(board) - finished - (finished - started) // 4)
    board[_TIMES] = started - asked + late


@inlined
def _post(board: Pointer) -> None:
    state = advance(board, _STATE)
    if board[_GET_CORE]:
        call_address(board[_GET_CORE], address(advance(board, _CALLERS_CORE)), 0, 0)
    serial = atomic_add(state, _SERIAL) // _SERIAL + 1
    for helper in range(board[_WANTED]):
        seat = advance(board, _SEATS + _SEAT * helper)
        asleep = advance(seat, _ASLEEP)
        if not atomic_read(asleep) or (serial < seat[_WAKES_FOR] and not board[_WAKES_ALL]):
            continue
        if atomic_swap(asleep, 1, 0):
            seat[_WAKES_FOR] = serial
            call_address(board[_RELEASE], seat[_LOCK], 0, 0)
    call_address(board[_FUNCTION], board[_ARGUMENT], 0, 0)
    atomic_add(state, _SERIAL)
    spins = 0
    while atomic_read(state) % _SERIAL:
        spins += 1
        if spins > _SPINS:  # the helper may be waiting for this very core
            call_address(board[_YIELD], 0, 0, 0)


@inlined
def _shares_the_callers_core(board: Pointer, seat: Pointer) -> bool:
    if not board[_GET_CORE]:
        return False
    call_address(board[_GET_CORE], address(advance(seat, _CORE)), 0, 0)
    return seat[_CORE] == board[_CALLERS_CORE]


@inlined
def _serve(seat: Pointer) -> None:
    board = advance(seat, -_SEATS - _SEAT * seat[_NUMBER])
    state, asleep = advance(board, _STATE), advance(seat, _ASLEEP)
    idle = rest = 0
    expected = atomic_read(state) // _SERIAL | 1
    while True:
        seen = atomic_read(state)
        serial = seen // _SERIAL
        is_wanted = seat[_NUMBER] < atomic_read(advance(board, _WANTED))
        if serial == expected and is_wanted and not _shares_the_callers_core(board, seat):
            if atomic_swap(state, seen, seen + 1):  # it fails if the job has closed since
                call_address(board[_FUNCTION], board[_ARGUMENT], 0, 0)
                atomic_add(state, -1)
                expected, idle, rest = serial + 2, 0, rest * 3 // 4
        elif serial < expected and idle < _YIELDS:
            call_address(board[_YIELD], 0, 0, 0)
            idle += 1
        else:
            if serial >= expected and is_wanted:
                rest = min(2 * rest + 1, _LONGEST_REST)
                seat[_WAKES_FOR] = serial + 2 * rest
            # A job posted just now may find it still awake, and is then done without it.
            atomic_swap(asleep, 0, 1)
            call_address(board[_ACQUIRE], seat[_LOCK], 1, 0)
            expected, idle = atomic_read(advance(seat, _WAKES_FOR)), 0
