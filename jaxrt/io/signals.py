"""Turn Ctrl-C and SIGTERM into exceptions while there is something to save or to clean up.

At other times SIGTERM keeps its default, which ends the process sooner than any handler could.
`signal.pthread_sigmask` cannot postpone a signal: one of XLA's threads takes it, and the handler runs anyway.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_DEFAULTS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_received: list[int] = []
_uninterrupted: set[CodeType] = set()


class Terminated(SystemExit):
    """SIGTERM's counterpart of KeyboardInterrupt."""


STOPS = (KeyboardInterrupt, Terminated)


@contextmanager
def interruptible() -> Iterator[None]:
    """Let SIGTERM unwind the block before it ends the process. A caller's own handlers stay."""
    taken = [n for n, default in _DEFAULTS.items() if _is_main() and signal.getsignal(n) == default]
    try:
        for number in taken:
            signal.signal(number, _handle)
        yield
        check_signals()
    finally:
        if taken:
            _restore(taken)


def uninterrupted(function: Function) -> Function:
    """A signal that comes while `function` runs waits for `check_signals`."""
    _uninterrupted.add(function.__code__)
    return function


def check_signals() -> None:
    """Act on a signal that had to wait, or whose exception was lost in a finalizer, as h5py and JAX have."""
    if _received and _is_main() and not isinstance(sys.exception(), STOPS):
        _stop()


@uninterrupted
def _restore(taken: list[int]) -> None:
    for number in taken:
        signal.signal(number, _DEFAULTS[number])
    is_terminated = signal.SIGTERM in _received
    _received.clear()
    if is_terminated:
        signal.raise_signal(signal.SIGTERM)


def _handle(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    if not any(caller.f_code in _uninterrupted for caller, _ in walk_stack(frame)):
        _stop()


def _stop() -> NoReturn:
    raise Terminated(128 + signal.SIGTERM) if signal.SIGTERM in _received else KeyboardInterrupt()


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()
