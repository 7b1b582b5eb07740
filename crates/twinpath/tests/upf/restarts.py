"""Sessions from one process to the next."""

import os
import pathlib
import signal
import subprocess
import time

from scapy.contrib import pfcp as p

from cores import Free5gc, Open5gs
from life import SETTINGS, UE, VOICE, buffered
from rig import CONFIG, LIBC, N3, PATIENCE, Upf, ip, same, until
from smf import NO_SUCH_SESSION, Smf, every, one, usage
from traffic import Bearer, Gnb, Server

CLONE_NEWNS = 0x20000
NO_ASSOCIATION = 72
LOG = pathlib.Path("log")


class Pinned(Upf):
    """With a bpffs, and with 1 MiB for its state. Both end with this process."""

    def __init__(self, settings):
        same(LIBC.unshare(CLONE_NEWNS), 0)
        script = "mount --make-rprivate / && mkdir pins state && mount -t bpf bpf pins"
        subprocess.check_call(f"{script} && mount -t tmpfs -o size=1m state state", shell=True)
        super().__init__(settings)
        self.journal = pathlib.Path("state", self.name, "pfcp-sessions")

    def configure(self, settings):
        super().configure(f"max_sessions = 1000\n{settings}")
        self.edit("[dataplane]\n", '[dataplane]\npin_dir = "pins"\n')

    def edit(self, old, new):
        CONFIG.write_text(CONFIG.read_text().replace(old, new))

    def end(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.wait(PATIENCE)

    def start(self):
        print(LOG.read_text())
        self.process = self.spawn()
        until(lambda: self.process.poll() is not None or self.attempt("status").returncode == 0)
        assert self.process.poll() is None, LOG.read_text()


def sequence_number(report):
    (member,) = every(report, p.IE_UsageReport_SRR)
    return one(member, p.IE_UR_SEQN).number


def expect_restart(upf, smf, stamp, session):
    """Returns the new stamp."""
    assert smf.heartbeat() > stamp
    smf.request(p.PFCPSessionDeletionRequest, [], session.seid, cause=NO_ASSOCIATION)
    same(upf.status()["upf"]["sessions"], 0)
    return smf.associate().heartbeat()


def sessions_and_usage_outlive_the_process():
    gnb, server, voice = Gnb(), Server(), Server(port=41005)
    with Pinned(SETTINGS) as upf:
        smf = Smf("192.0.2.4", N3, "ran").associate()
        stamp = smf.heartbeat()
        sleeper = Free5gc(smf, "198.18.0.3")
        sleeping = Bearer("198.18.0.3", sleeper.teid, gnb, 0x20, qfi=9)
        session = Open5gs(smf, UE, threshold=3000)
        session.activate(gnb, 0x10)
        bearer = Bearer(UE, session.teid, gnb, 0x10, qfi=1)
        endings = [("kernel", signal.SIGKILL), ("user", signal.SIGKILL), ("user", signal.SIGUSR2)]
        for number, (placement, how) in enumerate(endings):
            upf.place(placement)
            sleeper.idle()
            down = bearer.exchange(server)
            listed = upf.sessions()
            upf.end(how)
            if number == 0:
                upf.start()
                same(upf.sessions(), listed)
                upf.end()

            # The threshold is crossed, and a subscriber is called, while no process runs.
            down += sum(bearer.exchange(server, b"x" * 1000) for _ in range(4))
            server.send(sleeping.ue, b"wake up")
            upf.start()
            assert "twinupf" in ip("upf", f"route get {UE}")
            same(smf.heartbeat(), stamp)
            report = session.report()
            same(usage(report), [(1, {"VOLTH"}, (0, down), None)])
            same(sequence_number(report), number)
            sleeper.expect_paging(sleeper.paged_pdr)
            same(buffered(upf), 1)
            sleeper.activate(gnb, 0x20)
            sleeping.expect(b"wake up")
            smf.expect_no_report()

        # It still knows the CHOOSE ID.
        session.add_flow(VOICE, qfi=2)
        same(session.chosen[6].TEID, session.teid)
        session.activate(gnb, 0x10)
        upf.end()
        down = Bearer(UE, session.teid, gnb, 0x10, qfi=2).exchange(voice)
        upf.start()
        answer = smf.request(p.PFCPSessionDeletionRequest, [], session.seid)
        same([report.bytes for report in usage(answer)], [(0, 0), (0, down)])
        upf.end()
        upf.start()
        smf.sequence -= 1
        same(bytes(smf.request(p.PFCPSessionDeletionRequest, [], session.seid)), bytes(answer))
        smf.request(p.PFCPSessionDeletionRequest, [], session.seid, cause=NO_SUCH_SESSION)
    assert not upf.journal.parent.exists()


def static(number):
    ue, peer = f"198.18.1.{number}", "192.0.2.2"
    return f'[[upf.session]]\nue = "{ue}"\nteid = {900 + number}\npeer = "{peer}"\npeer_teid = 7\n'


def a_start_keeps_all_sessions_or_shows_a_new_stamp():
    gnb, server = Gnb(), Server()
    with Pinned(SETTINGS + static(1) + static(2)) as upf:
        smf = Smf("192.0.2.4", N3, "ran").associate()
        stamp, session = smf.heartbeat(), Free5gc(smf, UE)
        upf.end()
        upf.configure(SETTINGS + static(2) + static(3))
        upf.start()
        for number in (2, 3):
            Bearer(f"198.18.1.{number}", 900 + number, gnb, 7).exchange(server)
        same((smf.heartbeat(), upf.status()["upf"]["sessions"]), (stamp, 3))

        upf.end()
        upf.configure(SETTINGS)
        upf.edit("max_sessions = 1000", "max_sessions = 2000")
        upf.start()
        assert "not restored, and SMFs will see a restart: `max_sessions`" in LOG.read_text()
        stamp = expect_restart(upf, smf, stamp, session)

        # As on a file system that has become read-only, nothing in the file shows what it lacks.
        earlier = upf.journal.read_bytes()
        session = Free5gc(smf, UE)
        upf.end()
        upf.journal.write_bytes(earlier)
        upf.start()
        assert "pfcp-sessions is incomplete" in LOG.read_text()
        stamp = expect_restart(upf, smf, stamp, session)

        session = Free5gc(smf, UE)
        upf.end()
        upf.command("detach")
        assert not upf.journal.parent.exists()
        until(lambda: time.time() + 2_208_988_800 >= stamp + 1)
        upf.start()
        expect_restart(upf, smf, stamp, session)


def a_full_disk_stops_nothing_and_hides_no_loss():
    gnb, server, ballast = Gnb(), Server(), pathlib.Path("state/ballast")
    with Pinned(SETTINGS) as upf:
        smf = Smf("192.0.2.4", N3, "ran").associate()
        stamp, sessions = smf.heartbeat(), []

        def overflow():
            free = os.statvfs("state")
            ballast.write_bytes(bytes(free.f_bavail * free.f_frsize))
            while not upf.status()["unsaved"]:
                sessions.append(Free5gc(smf, f"198.18.0.{len(sessions) + 2}"))
            sessions[-1].activate(gnb, 0x10)
            Bearer(sessions[-1].ue, sessions[-1].teid, gnb, 0x10, qfi=9).exchange(server)

        overflow()
        ballast.unlink()
        until(lambda: not upf.status()["unsaved"])
        same(LOG.read_text().count("No space left"), 1)
        upf.end()
        upf.start()
        same((smf.heartbeat(), upf.status()["upf"]["sessions"]), (stamp, len(sessions)))

        overflow()
        upf.end()
        upf.start()
        assert "pfcp-sessions is incomplete" in LOG.read_text()
        expect_restart(upf, smf, stamp, sessions[0])
