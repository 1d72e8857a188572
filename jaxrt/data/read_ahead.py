"""Read on a thread while the caller computes."""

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
    ready: SimpleQueue[list[Item] | BaseException] = SimpleQueue()
    room, abandoned = threading.Semaphore(0), threading.Event()

    def produce() -> None:
        try:
            with closing(items):
                for item in items:
                    ready.put([item])
                    room.acquire()
                    if abandoned.is_set():
                        break
            ready.put([])
        except BaseException as error:
            ready.put(error)

    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(produce,), name="jaxrt-reader", daemon=True)
    thread.start()
    try:
        while True:
            result = ready.get()
            if isinstance(result, BaseException):
                raise result
            if not result:
                return
            room.release()
            yield result.pop()
    finally:
        abandoned.set()
        room.release()
        if thread is not threading.current_thread():  # The garbage collector may close this from any thread.
            thread.join(_PATIENCE_SECONDS)
