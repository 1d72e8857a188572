"""See which fast kernels run."""

from dataclasses import replace
from functools import wraps

from jaxrt.backends import dispatch


def noting(function, calls):
    @wraps(function)
    def spy(*arguments, **named):
        calls.append(function.__name__)
        return function(*arguments, **named)

    return spy


def kernels_traced(monkeypatch):
    """A list that gets a fast kernel's name whenever that is traced."""
    calls = []
    for key, kernels in dispatch.FAST_KERNELS.items():
        spies = [replace(kernel, function=noting(kernel.function, calls)) for kernel in kernels]
        monkeypatch.setitem(dispatch.FAST_KERNELS, key, spies)
    return calls
