"""Several hosts on one machine, as namespaces on a private bridge. It needs root.

Run as a program, it is the remote shell through which mpirun reaches them, or that shell's server.
A remote process is thus no descendant of its launcher, has none of its variables, and cannot be
started across a link that is down.
"""

import contextlib
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Self

HEAD = "head"
SHELL_PORT = 514
NEW_HOST = ["unshare", "--net", "--uts", "--mount", "--propagation", "private"]


def can_make_hosts() -> bool:
    return subprocess.run([*NEW_HOST, "true"], capture_output=True).returncode == 0


class Hosts:
    """A head and `count` nodes. All see `shared`, a file system of that many bytes."""

    def __init__(self, folder: Path, count: int, shared_bytes: int = 2 << 30) -> None:
        self.nodes = [f"node{number}" for number in range(1, count + 1)]
        self.shared = folder / "shared"
        self.hostfile = folder / "hostfile"
        self._folder = folder
        self._shared_bytes = shared_bytes
        self._servers: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        while processes := self.processes():
            for pid in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        for server in self._servers.values():
            server.kill()
            server.wait()

    def _build(self) -> None:
        names = [HEAD, *self.nodes]
        addresses = "".join(f"{self.address(name)} {name}\n" for name in names)
        (self._folder / "hosts").write_text("127.0.0.1 localhost\n" + addresses)
        self.hostfile.write_text("".join(f"{name} slots=1\n" for name in self.nodes))
        shell = self._folder / "rsh"
        shell.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "$@"\n')
        shell.chmod(0o755)
        self.shared.mkdir()

        self._start(HEAD, [])
        self.run(HEAD, "mount", "--bind", self._folder / "hosts", "/etc/hosts")
        self.run(HEAD, "mount", "-t", "tmpfs", "-o", f"size={self._shared_bytes}", "x", self.shared)
        self._ip(HEAD, "link add name eth0 type bridge")
        for name in self.nodes:
            self._start(name, self.on(HEAD))
            pid = self._servers[name].pid
            self._ip(HEAD, f"link add name {name} type veth peer name eth0 netns {pid}")
            self._ip(HEAD, f"link set {name} master eth0 up")
        for name in names:
            self.run(name, "hostname", name)
            self._ip(name, f"address add {self.address(name)}/24 dev eth0")
            self._ip(name, "link set lo up")
            self._ip(name, "link set eth0 up")
        while self.nodes and "UP" not in self._ip(HEAD, "-brief link show eth0").split()[1]:
            time.sleep(0.05)

    def _start(self, name: str, within: list[str]) -> None:
        command = [*within, *NEW_HOST, sys.executable, "-IS", __file__]
        clean = {"PATH": os.environ["PATH"], "HOME": str(self._folder)}
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=clean)
        self._servers[name] = server
        if server.stdout is None or not server.stdout.readline():
            raise RuntimeError(f"cannot make the host {name}")

    def _ip(self, name: str, words: str) -> str:
        return self.run(name, "ip", *words.split())

    def address(self, name: str) -> str:
        return f"10.99.0.{[HEAD, *self.nodes].index(name) + 1}"

    def on(self, name: str) -> list[str]:
        """The words that make a command run on that host."""
        enter = ["nsenter", f"--target={self._servers[name].pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", f"OMPI_MCA_plm_rsh_agent={self._folder / 'rsh'}"]

    def run(self, name: str, *command: str | Path) -> str:
        return subprocess.check_output([*self.on(name), *command], text=True)

    def seen(self, path: Path) -> Path:
        """Where this process finds what the head has at `path`."""
        return Path(f"/proc/{self._servers[HEAD].pid}/root{path}")

    def set_link(self, name: str, *, up: bool) -> None:
        self._ip(HEAD, f"link set {name} {'up' if up else 'down'}")

    def answers(self, name: str) -> bool:
        """Whether the head can log in to it."""
        call = [*self.on(HEAD), str(self._folder / "rsh"), name, "true"]
        return subprocess.run(call, capture_output=True).returncode == 0

    def processes(self) -> dict[int, str]:
        """The command of each that is on one of the hosts, but for their servers."""
        servers = {server.pid for server in self._servers.values()}
        ours = {_network_of(pid) for pid in servers} - {None, _network_of(os.getpid())}
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            if int(entry.name) not in servers and _network_of(int(entry.name)) in ours:
                with contextlib.suppress(OSError):
                    found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ")
        return found


def _network_of(pid: int) -> Path | None:
    try:
        return Path(f"/proc/{pid}/ns/net").readlink()
    except OSError:
        return None


class _Session(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        command = self.rfile.readline().decode()
        output = self.request.fileno()
        status = subprocess.call(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        self.wfile.write(b"\0%d\n" % status)


def _serve() -> None:
    server = socketserver.ThreadingTCPServer(("", SHELL_PORT), _Session)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()  # Until whoever made the host has gone.
    os._exit(0)


def _call(host: str, *words: str) -> int:
    try:
        connection = socket.create_connection((host, SHELL_PORT), timeout=3)
    except OSError as error:
        print(f"rsh: cannot connect to {host}: {error}", file=sys.stderr)
        return 255
    connection.settimeout(None)
    connection.sendall(" ".join(words).encode() + b"\n")
    for line in connection.makefile(errors="replace"):
        text, ended, status = line.partition("\0")
        print(text, end="", file=sys.stderr, flush=True)
        if ended:
            return int(status)
    return 255


if __name__ == "__main__":
    if len(sys.argv) == 1:
        _serve()
    sys.exit(_call(*sys.argv[1:]))
