"""The judge's side of `Judge`. Import it first: it takes standard output from the framework."""

import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait

_replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
_forks = multiprocessing.get_context("fork")


def serve(*functions):
    """A call with `ranks=N` runs in N forks, joined in a process group. Rank 0 gives the result."""
    by_name = {function.__name__: function for function in functions} | {"ready": dict}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        with tempfile.TemporaryDirectory() as scratch:
            reply = _run(by_name[name], arguments, arguments.pop("ranks", 1), scratch)
        print(json.dumps(reply), file=_replies, flush=True)


def _run(function, arguments, ranks, scratch):
    def run_rank(rank, pipe):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), JUDGE_SCRATCH=scratch)
        try:
            reply = {"result": function(**arguments)}
        except BaseException:  # torch's CheckpointException is not an Exception
            reply = {"error": traceback.format_exc()[-6000:]}
        for child in multiprocessing.active_children():  # an orphan would hold our pipes open
            child.kill()
        pipe.send(reply)

    pipes, processes = [], []
    for rank in range(ranks):
        ours, theirs = _forks.Pipe()
        processes.append(_forks.Process(target=run_rank, args=(rank, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    replies = {}
    try:
        while len(replies) < ranks:
            ready = wait([pipe for pipe in pipes if pipe not in replies], timeout=600)
            if not ready:
                return {"error": "no answer in 10 minutes"}
            replies[ready[0]] = reply = ready[0].recv()
            if "error" in reply:
                return reply
        return replies[pipes[0]]
    except EOFError:
        return {"error": "a rank died"}
    finally:
        for process in processes:
            process.kill()
            process.join()
