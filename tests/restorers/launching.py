"""Runs the command in other processes, which are forked from one that has imported torch.

Every socket is on 127.0.0.1. Torch's store would listen on all addresses, so it is given one.
"""

import multiprocessing
import os
import socket
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from torch.distributed import TCPStore

HOST = "127.0.0.1"
PATIENCE = 600  # seconds; only a hang takes this long

_context = multiprocessing.get_context("forkserver")
_SLOW_IMPORTS = """
    restorers.cli restorers.training.trainer attnzoo.backends.cpu.attention pytest
    torch._dynamo torch.distributed.run numba.np.arraymath numba.np.linalg scipy.linalg
"""
_context.set_forkserver_preload(_SLOW_IMPORTS.split())


class Child:
    """Calls `function(*arguments)` in a new process, and collects what it prints."""

    def __init__(self, function, *arguments, **environment):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        threads = torch.get_num_threads()
        settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": threads, **environment}
        self.process = _context.Process(
            target=_call, args=(function, arguments, settings, self._out, self._err)
        )
        self.process.start()

    def wait(self):
        self.process.join(PATIENCE)
        if self.process.is_alive():
            for process in [*self.workers(), self.process]:
                process.kill()
            raise TimeoutError(self.err)
        return self.process.exitcode

    def workers(self):
        return psutil.Process(self.process.pid).children()

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()


def _call(function, arguments, settings, out, err):
    os.environ.update({name: str(value) for name, value in settings.items()})
    tempfile.tempdir = str(out.parent)  # torchrun leaves a folder of logs
    torch.set_num_threads(settings["OMP_NUM_THREADS"])
    for stream, path in ((sys.stdout, out), (sys.stderr, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
    function(*arguments)


def command(*arguments):
    from restorers.cli import main

    main([str(argument) for argument in arguments])


def _store(listener, **options):
    port = listener.getsockname()[1]
    options |= {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    return TCPStore(HOST, port, is_master=True, **options)


@contextmanager
def ranks(count, function, *arguments):
    """Processes with the environment that torchrun gives, but no launcher to end them."""
    store = _store(socket.create_server((HOST, 0)))
    shared = {"WORLD_SIZE": count, "MASTER_ADDR": HOST, "MASTER_PORT": store.port}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "OMP_NUM_THREADS": 1}
    children = [Child(function, *arguments, RANK=n, LOCAL_RANK=n, **shared) for n in range(count)]
    try:
        yield children
    finally:
        for child in children:
            child.process.kill()


def torchrun(*arguments, nodes=1, processes=2):
    """One real launcher for each node, running `-m restorers` with these arguments."""
    with socket.create_server((HOST, 0)) as listener:
        options = [f"--nnodes={nodes}", f"--nproc-per-node={processes}", f"--master-addr={HOST}"]
        options += [f"--master-port={listener.getsockname()[1]}"]
        return [
            Child(
                _launch,
                None if node else listener,
                [*options, f"--node-rank={node}", "-m", "restorers", *map(str, arguments)],
                OMP_NUM_THREADS=1,
            )
            for node in range(nodes)
        ]


def _launch(listener, arguments):
    from torch.distributed.run import main

    server = listener and _store(listener, multi_tenant=True)  # the launcher finds it by its port
    main(arguments)
    del server
