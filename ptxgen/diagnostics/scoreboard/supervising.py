"""Running the scoreboard in a worker process, so that a crash, a hang or a spoilt CUDA context loses one figure."""

import multiprocessing
import tempfile
from collections.abc import Callable, Generator
from contextlib import closing

from ptxgen.diagnostics.scoreboard.report import Facts, Key, Settings
from ptxgen.errors import PtxgenError

_START_SECONDS = 600
"""For a worker to import torch and open the device."""


def measure(settings: Settings, work: Callable[..., None], known: dict[Key, Facts]) -> Generator[Key, None, None]:
    """Fill `known` with the facts of each step, and yield the step's key whenever it gains some.

    `work` is the worker's function. Where its process dies or a step runs out of time, that step is marked as failed
    and a new process goes on with the next.
    """
    with tempfile.TemporaryDirectory(prefix="ptxgen-bench-") as cache_folder:
        while True:
            before = repr(known)
            if (yield from _one_worker(settings, work, known, cache_folder)):
                return
            if repr(known) == before:
                raise PtxgenError("The benchmark's process ended without measuring anything; its own message is above.")


def _one_worker(
    settings: Settings, work: Callable[..., None], known: dict[Key, Facts], cache_folder: str
) -> Generator[Key, None, bool]:
    """Returns whether the worker reached the end."""
    context = multiprocessing.get_context("spawn")  # A CUDA context does not survive a fork.
    pipe, workers_end = context.Pipe(duplex=False)
    process = context.Process(target=work, args=(workers_end, settings, known, cache_folder))
    process.start()
    workers_end.close()
    running: Key | None = None
    try:
        with closing(pipe):
            while pipe.poll(settings.seconds if running else _START_SECONDS):
                if (message := pipe.recv()) is None:
                    return True
                running, facts = message
                if facts is not None:
                    known.setdefault(message[0], {}).update(facts)
                    yield message[0]
        cause = f"It was stopped after {settings.seconds} seconds; raise --timeout if it needs more."
    except EOFError:
        process.join(settings.seconds)
        cause = f"Its process ended with the code {process.exitcode}."
    finally:
        process.kill()
        process.join()
    if running:
        known.setdefault(running, {}).setdefault("failed", cause)
        yield running
    return False
