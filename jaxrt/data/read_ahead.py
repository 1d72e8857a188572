"""Read on a thread while the caller computes.

A ThreadPoolExecutor would not do: Python waits for its threads at exit, even if a user's generator is stuck.
"""

import contextvars
import threading
from collections.abc import Generator
from contextlib import closing
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")

_PATIENCE_SECONDS = 2  # A user's generator may be blocked for good; it must not hold up Ctrl-C.


def read_ahead(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Yield `items`, the next being made in advance. An error comes in its turn; closing ends the thread."""
    wanted: SimpleQueue[bool] = SimpleQueue()
    ready: SimpleQueue[Item | BaseException] = SimpleQueue()

    def produce() -> None:
        try:
            with closing(items):
                while wanted.get():
                    ready.put(next(items))
        except BaseException as error:
            ready.put(error)

    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(produce,), name="jaxrt-reader", daemon=True)
    thread.start()
    try:
        wanted.put(True)
        while not isinstance(result := ready.get(), BaseException):
            wanted.put(True)
            yield result
        if not isinstance(result, StopIteration):
            raise result
    finally:
        wanted.put(False)
        if thread is not threading.current_thread():  # The garbage collector may close this from any thread.
            thread.join(_PATIENCE_SECONDS)
