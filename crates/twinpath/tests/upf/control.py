"""The commands around a running UPF."""

import pathlib

from scapy.contrib import pfcp as p

from cores import Free5gc, Open5gs
from life import SETTINGS, UE
from rig import N3, PATIENCE, Upf, host_state, ip, same, udp
from sizes import static
from smf import NO_SUCH_SESSION, Smf, usage
from traffic import Bearer, Gnb, Server


def reload_keeps_sessions():
    gnb, server = Gnb(), Server()
    kept, removed = static("198.18.1.1", 101, gnb.address), static("198.18.1.2", 102, gnb.address)
    added = static("198.18.1.3", 103, gnb.address)
    with Upf(SETTINGS + kept + removed) as upf:
        smf = Smf("192.0.2.4", N3, "ran").associate()
        stamp, session = smf.heartbeat(), Free5gc(smf, UE)
        session.activate(gnb, 0x10)
        dynamic = Bearer(UE, session.teid, gnb, 0x10, qfi=9)
        fixed = [Bearer(f"198.18.1.{n}", 100 + n, gnb, 100 + n, qfi=9) for n in (1, 2, 3)]

        for settings, cause in (
            (SETTINGS + "max_sessions = 5\n" + added, "upf.max_sessions"),
            (SETTINGS + added + static(UE, 104, gnb.address), UE),
            (SETTINGS + added + static("198.18.1.4", session.teid, gnb.address), "TEID"),
        ):
            upf.configure(settings)
            refusal = upf.attempt("reload")
            assert refusal.returncode == 1 and cause in refusal.stderr, refusal
            same(upf.status()["upf"]["sessions"], 3)
        for bearer in (dynamic, fixed[0], fixed[1]):
            bearer.exchange(server)

        wider = SETTINGS.replace("ue_pools = [", 'ue_pools = ["198.19.0.0/16", ')
        upf.configure(wider + kept + added)
        upf.command("reload")
        assert "198.19.0.0/16" in ip("upf", "route")
        for _ in upf.placements():
            for bearer in (dynamic, fixed[0], fixed[2]):
                bearer.exchange(server)
            with upf.dropping(1):
                server.send(fixed[1].ue, b"gone")
        same((smf.heartbeat(), session.query(2).packets), (stamp, (3, 3)))
        (listed,) = upf.sessions("--ue 198.18.1.1")["sessions"]
        same(listed["urrs"][0]["uplink"]["packets"], 3)


def sessions_are_listed():
    gnb, server = Gnb(), Server()
    with Upf(SETTINGS + static("198.18.1.0", 1000, gnb.address) + "count = 8000\n") as upf:
        session = Free5gc(Smf("192.0.2.4", N3, "ran").associate(), UE)
        session.add_flow("permit out 17 from 198.51.100.0/24 5060 to assigned", qfi=5)
        last = Bearer("198.18.32.63", 8999, gnb, 8999, qfi=9)
        for _ in upf.placements():
            size = last.exchange(server)

        listing = upf.sessions()
        same((listing["total"], len(listing["sessions"])), (8001, 20))
        same(len({found["seid"] for found in upf.sessions("--limit 9000")["sessions"]}), 8001)
        for choice in ("--teid 8999", "--teid 0x2327", f"--ue {last.ue}"):
            (found,) = upf.sessions(choice)["sessions"]
            same(found["urrs"][0]["downlink"], {"bytes": 2 * size, "packets": 2})
        same(upf.sessions("--teid 9000")["sessions"], [])

        text = upf.command(f"upf sessions --seid {session.seid}")
        for part in (UE, "192.0.2.4", "198.51.100.0/24 port 5060"):
            assert part in text, text
        assert "8,001" in upf.command("status")


def forgotten_sessions_give_way_or_are_deleted():
    gnb, server = Gnb(), Server()
    with Upf(SETTINGS + static("198.18.1.1", 101, gnb.address)) as upf:
        smf = Smf("192.0.2.4", N3, "ran").associate()
        old = down = None
        for _ in upf.placements():
            session = Open5gs(smf, UE)
            if old:
                same(usage(old.report()), [(1, {"TERMR"}, (0, down), None)])
            session.activate(gnb, 0x10)
            old, down = session, Bearer(UE, session.teid, gnb, 0x10, qfi=1).exchange(server)
        same(upf.status()["upf"]["counts"]["pfcp.sessions_replaced"], 1)

        for words, cause in (("", "required"), ("--teid 101", "static"), ("--teid 7", "no such")):
            refusal = upf.attempt(f"upf sessions delete {words}")
            assert refusal.returncode != 0 and cause in refusal.stderr, refusal
        assert f"session {old.seid} is deleted" in upf.command(f"upf sessions delete --ue {UE}")
        same(usage(old.report()), [(1, {"TERMR"}, (0, down), None)])
        same(upf.sessions()["total"], 1)
        with upf.dropping(1):
            server.send(UE, b"gone")

        for _ in range(60):
            smf.request(p.PFCPSessionDeletionRequest, [], old.seid, cause=NO_SUCH_SESSION)
        why = f"Deletion Request from 192.0.2.4:8805 for session {old.seid}: no such session"
        assert 10 <= pathlib.Path("log").read_text().count(why) < 30


def a_failed_start_says_why():
    before = host_state()
    taken = udp("upf", "198.51.100.1", 8805)
    for settings, cause in (
        (f'n3 = "{N3}"\nn4 = "198.51.100.1"', "another program has UDP port 8805"),
        (f'n3 = "{N3}"\nue_pools = ["198.51.100.0/24"]', "already has a route"),
    ):
        same(Upf(settings).spawn().wait(PATIENCE), 1)
        log = pathlib.Path("log").read_text()
        assert cause in log and "help: " in log, log
        same(host_state(), before)
    taken.close()
