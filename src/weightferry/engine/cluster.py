"""Splits the schedule over a Ray cluster whose nodes share the source and the destination.

Each Ray task writes a batch of neighbouring slabs straight to the destination. Only the plan goes
out through Ray, and only `JournalEntry` comes back.
"""

import os
import pickle
import socket
from collections.abc import Iterator
from importlib import import_module
from itertools import islice
from typing import Any

from weightferry.engine import ray_session
from weightferry.engine.budget import Budget
from weightferry.engine.executor import Executor, JournalEntry
from weightferry.engine.journal import Journal, Progress
from weightferry.engine.schedule import Schedule
from weightferry.errors import UsageError, WeightferryError, first_line
from weightferry.storage.target import OutageError, Writer
from weightferry.units import MIB

# A batch is what a lost worker costs. Each cut between batches reads a few slabs twice.
_LEAST_BATCH = 32 * MIB
_MOST_BATCH = 896 * MIB
_CORES_PER_TASK = 4  # about what the threads of one Python process can keep busy
_RETRIES = 10

_unpickled: dict[str, tuple[Schedule, Writer]] = {}  # in a worker: the job of its last task


def perform(
    address: str,
    schedule: Schedule,
    writer: Writer,
    budget: Budget,
    executor: Executor,
    journal: Journal,
    show_progress: Progress,
) -> None:
    """Have the cluster do the pending tasks. `executor` only gathers the CRCs that it reports."""
    with ray_session.connected(address) as environment:
        ray: Any = import_module("ray")
        cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        cores = min([_CORES_PER_TASK, *filter(None, cpus)]) if any(cpus) else 1
        workers = max(1, sum(count // cores for count in cpus))
        perform_batch = ray.remote(
            num_cpus=cores, max_retries=_RETRIES, scheduling_strategy="SPREAD"
        )(_perform_batch)
        # Ray would fetch a bare reference for every task. In a list, a worker fetches it once.
        job = os.urandom(16).hex(), [ray.put(ray.cloudpickle.dumps((schedule, writer)))]
        size = min(max(schedule.plan.size // (4 * workers), _LEAST_BATCH), _MOST_BATCH)

        def launch(batches: Iterator[list[int]], count: int) -> list[Any]:
            return [
                perform_batch.remote(
                    *job, budget, environment, batch, executor.crcs_needed_by(batch)
                )
                for batch in islice(batches, count)
            ]

        running: list[Any] = []
        try:
            # The second round writes the slabs that hold a CRC of another batch's bytes.
            for _ in range(2):
                batches = schedule.batches(list(journal.pending()), size)
                # Launch twice what can run, so that no worker idles and an autoscaler sees demand.
                while running := running + launch(batches, 2 * workers + 2 - len(running)):
                    finished, running = ray.wait(running, timeout=1)
                    for entry in ray.get(finished):
                        if isinstance(entry, WeightferryError):
                            raise entry
                        executor.add_crcs(entry)
                        journal.record(entry)
                        show_progress(journal.recorded_bytes, schedule.plan.size)
                size = _LEAST_BATCH
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            raise OutageError(
                f"The Ray cluster failed: {first_line(cause)} Every node needs the same "
                "weightferry. Run the same command again to carry on."
            ) from error
        finally:
            for task in running:
                ray.cancel(task, force=True)


def _perform_batch(
    key: str,
    job: list[Any],
    budget: Budget,
    environment: dict[str, str],
    tasks: list[int],
    known_crcs: JournalEntry,
) -> JournalEntry | WeightferryError:
    import ray

    os.environ.update(environment)
    try:
        if key not in _unpickled:
            _unpickled.clear()
            _unpickled[key] = pickle.loads(ray.get(job[0]))
        executor = Executor(*_unpickled[key], budget)
        executor.add_crcs(known_crcs)
        executor.perform(tasks, lambda task: None)
        return executor.flush()
    except WeightferryError as error:
        if isinstance(missing := error.__context__, FileNotFoundError):
            return UsageError(
                f"The Ray node {socket.gethostname()} cannot see {missing.filename}. Put the "
                "source and the destination in a bucket, or at paths that every node shares."
            )
        return error
