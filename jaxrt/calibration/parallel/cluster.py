"""Connect to a Dask cluster, as an executor."""

import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from ...errors import JaxrtError, printable, quoted, warn


@contextmanager
def cluster_executor(address: str) -> Iterator[Executor]:
    import asyncio  # which every other run is spared

    try:
        from distributed import Client
    except ImportError as error:
        raise JaxrtError("--cluster needs Dask. Install jaxrt with its `cluster` extra.") from error
    if not address.strip():  # Dask would look for a scheduler in its settings, or start one
        raise JaxrtError("the cluster's address is empty, expected one such as tcp://HOST:8786")
    try:
        asyncio.run(_check_reachable(address))
        client = Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise JaxrtError(
            f"no Dask scheduler answers at {quoted(address)} ({printable(str(error))}). "
            "Start one with `dask scheduler`, and give the address that it prints."
        ) from error
    with client, warnings.catch_warnings():
        # A model that is scattered beforehand, as Dask advises, would be lost with its worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        if not client.nthreads():
            warn(f"the cluster at {quoted(address)} has no worker yet; waiting for one")
        yield client.get_executor(pure=False)


async def _check_reachable(address: str) -> None:
    """A Client that fails on a malformed address holds up the process's exit for a minute."""
    from distributed import Security
    from distributed.comm import connect

    connection = await connect(address, **Security().get_connection_args("client"))
    await connection.close()
