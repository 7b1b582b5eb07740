"""A running instance, the namespaces around it, and the checks that every scenario ends with."""

import contextlib
import ctypes
import json
import os
import pathlib
import signal
import socket
import struct
import subprocess
import time

# How long anything may take that is expected to happen. Nothing waits this long when all is well.
PATIENCE = float(os.environ["PATIENCE"])
TWINPATH = os.environ["TWINPATH"]
N3, N3_V6 = "192.0.2.1", "2001:db8:3::1"
CONFIG = pathlib.Path("upf.toml")

CLONE_NEWNET = 0x40000000
PR_SET_PDEATHSIG = 1
SO_RCVBUFFORCE = 33
ETH_P_ALL = 3
LIBC = ctypes.CDLL(None, use_errno=True)


def same(found, expected):
    assert found == expected, f"found {found!r}, expected {expected!r}"


def log():
    return pathlib.Path("log").read_text()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def inside(namespace):
    """Enters "ran", "dn", "ims" or "ue"; or stays in "upf"."""

    def enter(file):
        if LIBC.setns(file.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")

    here = "/proc/thread-self/ns/net"
    there = here if namespace == "upf" else os.environ[f"NS_{namespace.upper()}"]
    with open(here) as home, open(there) as away:
        enter(away)
        try:
            yield
        finally:
            enter(home)


def ip(namespace, words):
    with inside(namespace):
        return subprocess.check_output(["ip", *words.split()], text=True)


def family(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def udp(namespace, address, port):
    with inside(namespace):
        made = socket.socket(family(address), socket.SOCK_DGRAM)
    made.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 8 << 20)
    made.settimeout(PATIENCE)
    made.bind((address, port))
    return made


def waiting(sock):
    """Takes what has arrived already."""
    sock.setblocking(False)
    found = []
    with contextlib.suppress(BlockingIOError):
        while True:
            found.append(sock.recvfrom(65535))
    sock.settimeout(PATIENCE)
    return found


def tap(namespace, interface):
    with inside(namespace):
        made = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    made.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 32 << 20)
    made.bind((interface, ETH_P_ALL))
    return made


def host_state():
    """What an instance must leave as it found it."""
    settings = pathlib.Path("/proc/sys/net/ipv4/conf").glob("*/*")
    settings = [*settings, *pathlib.Path("/proc/sys/net").glob("ipv?/neigh/*/unres_qlen_bytes")]
    routes = ip("upf", "route show table all") + ip("upf", "rule") + ip("upf", "-6 rule")
    links = json.loads(ip("upf", "-json link"))
    return (
        {str(path): path.read_text() for path in settings},
        sorted(line for line in routes.splitlines() if "fe80:" not in line),
        [(link["ifname"], link.get("xdp")) for link in links],
    )


class Upf:
    """An instance, for a `with` block. `settings` is the body of its `[upf]` section."""

    def __init__(self, settings, interfaces=("n3", "n6")):
        self.name = f"upf-test-{os.getpid()}"
        self.interfaces = interfaces
        self.configure(settings)

    def configure(self, settings):
        chains = (f'[[interface]]\nname = "{name}"\nchain = ["upf"]\n' for name in self.interfaces)
        head = f'name = "{self.name}"\n[dataplane]\nstate_dir = "state"\n'
        CONFIG.write_text(f'{head}{"".join(chains)}[upf]\n{settings}')

    def spawn(self):
        with open("log", "w") as file:
            return subprocess.Popen(
                [TWINPATH, "run", "-c", CONFIG],
                stderr=file,
                preexec_fn=lambda: LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
            )

    def __enter__(self):
        self.before = host_state()
        self.taps = [tap("ran", "ran0"), tap("upf", "lo")]
        self.process = self.spawn()
        until(lambda: self.process.poll() is not None or self.attempt("status").returncode == 0)
        assert self.process.poll() is None, pathlib.Path("log").read_text()
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.attempt("status").stdout, self.attempt("upf sessions --limit 4").stdout)
        self.process.terminate()
        code = self.process.wait(PATIENCE)
        print(pathlib.Path("log").read_text())
        if not failure:
            same(code, 0)
            same(host_state(), self.before)
            self.dissect()

    def attempt(self, words):
        command = [TWINPATH, *words.split(), "--name", self.name]
        return subprocess.run(command, capture_output=True, text=True)

    def command(self, words):
        done = self.attempt(words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def status(self):
        return json.loads(self.command("status --json"))

    def sessions(self, words=""):
        return json.loads(self.command(f"upf sessions --json {words}"))

    def place(self, placement):
        self.command(f"placement set {placement}")

    def placements(self):
        """Yields in each placement, and checks that its engine had work to do."""
        for placement in ("kernel", "user"):
            print(f"placement {placement}")
            self.place(placement)
            before = self.status()["engines"][placement]["packets"]
            yield placement
            until(lambda: self.status()["engines"][placement]["packets"] > before)

    @contextlib.contextmanager
    def dropping(self, count):
        """The block's end waits until `count` more packets have been dropped."""

        def drops():
            status = self.status()
            refused = (n for name, n in status["upf"]["counts"].items() if "forbidden" in name)
            return sum(status["drops"].values()) + sum(refused)

        before = drops()
        yield
        until(lambda: drops() >= before + count)
        same(drops() - before, count)

    @contextlib.contextmanager
    def under_a_policy_rule(self):
        """Then Linux does the routing."""
        ip("upf", "rule add from 203.0.113.99 table 7")
        until(lambda: "policy routing" in pathlib.Path("log").read_text())
        yield
        ip("upf", "rule delete from 203.0.113.99 table 7")

    def dissect(self):
        """Has tshark look for faults in all that the instance sent to the RAN and the SMFs."""
        arrivals = sum(map(waiting, self.taps), [])
        assert arrivals
        with open("sent.pcap", "wb") as file:
            file.write(struct.pack("=IHHIIII", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 18, 1))
            for frame, (_, _, direction, *_) in arrivals:
                if direction != socket.PACKET_OUTGOING:
                    file.write(struct.pack("=IIII", 0, 0, len(frame), len(frame)) + frame)
        # What subscribers' TCPs say to each other is their affair.
        options = "-o ip.check_checksum:TRUE --disable-protocol tcp"
        # Only the loopback device shows what others sent too, and there we are 127.0.0.7.
        ours = "!(ip.src#1 == 127.0.0.4)"
        faulty = "_ws.malformed || _ws.expert.severity >= warning"
        command = ["tshark", "-n", "-r", "sent.pcap", *options.split(), "-V"]
        command += ["-Y", f"{ours} && ({faulty})"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0 and not done.stdout, done.stdout[:20000] + done.stderr
