"""What a session has counted, spent and kept, while the placement changes."""

import contextlib
import itertools
import threading
import time

from cores import Free5gc
from life import SETTINGS, UE, buffered
from rig import N3, Upf, inside, ip, same, until, waiting
from scapy.layers.inet import UDP
from smf import Smf
from traffic import Bearer, Gnb, Server, datagram, inner, wrap

PAYLOAD, SIZE = b"x" * 472, 500


def attach(**settings):
    gnb, server = Gnb(), Server()
    session = Free5gc(Smf("192.0.2.4", N3, "ran").associate(), UE, **settings)
    session.activate(gnb, 0x10)
    bearer = Bearer(UE, session.teid, gnb, 0x10, qfi=9)
    bearer.exchange(server)
    for urr in (1, 2):
        session.query(urr)
    return session, bearer, server


@contextlib.contextmanager
def moving(upf):
    """Changes the placement back and forth. Yields a test of whether it has done so six times."""
    stop, moves = threading.Event(), []

    def move():
        for placement in itertools.cycle(["user", "kernel"]):
            upf.place(placement)
            moves.append(placement)
            if stop.wait(0.05):
                break

    thread = threading.Thread(target=move)
    thread.start()
    try:
        yield lambda: len(moves) >= 6 or not thread.is_alive()
    finally:
        stop.set()
        thread.join()
    assert len(moves) >= 6
    assert all(engine["packets"] > 20 for engine in upf.status()["engines"].values())


def keep_usage_exact():
    with Upf(SETTINGS) as upf:
        session, bearer, server = attach()
        uplink = wrap(bearer.teid, datagram(UE, server.address, PAYLOAD), qfi=9)
        sent, reports = 0, []
        with moving(upf) as enough:
            while not enough():
                for _ in range(50):
                    bearer.gnb.send(uplink)
                    server.send(UE, PAYLOAD)
                sent += 50
                # While packets are on their way.
                reports.append(session.query(2))
                for _ in range(50):
                    server.socket.recv(2000)
                    bearer.gnb.socket.recv(2000)
        reports.append(session.delete()[1])
        for way in (0, 1):
            same(sum(report.packets[way] for report in reports), sent)
            same(sum(report.bytes[way] for report in reports), sent * SIZE)


def keep_a_rate_limit():
    """A bucket that a move refilled, or one for each engine, would let too many through."""
    per_second = 100
    with Upf(SETTINGS) as upf:
        session, bearer, server = attach(kbps=per_second * SIZE * 8 // 1000)
        uplink = wrap(bearer.teid, datagram(UE, server.address, PAYLOAD), qfi=9)

        def flood(count):
            """Returns the packets that passed each way, once the UPF has judged them all."""
            for _ in range(count):
                bearer.gnb.send(uplink)
                server.send(UE, PAYLOAD)
            offered = [0, 0]

            def judged():
                offered[:] = map(sum, zip(offered, session.query(1, before_qos=True).packets))
                return offered == [count, count]

            until(judged)
            passed = session.query(2).packets
            for receiver, number in zip((server, bearer.gnb), passed):
                for _ in range(number):
                    receiver.socket.recv(2000)
                same(waiting(receiver.socket), [])
            return passed

        # From here on the buckets are empty, and what passes is what time has put into them.
        while True:
            start = time.monotonic()
            if max(flood(100)) < 100:
                break
        rounds = []
        with moving(upf) as enough:
            while not enough() or time.monotonic() < start + 1:
                rounds.append(flood(100))
        allowance = (time.monotonic() - start) * per_second + 2
        for passed in map(sum, zip(*rounds)):
            assert 0 < passed <= allowance, (passed, allowance)


def keep_buffered_packets_in_order():
    with Upf(SETTINGS) as upf:
        session, bearer, server = attach()

        def taken_over():
            return upf.status()["events"].get("n6.taken_over", 0)

        for last in ("user", "kernel"):
            payloads = (b"number %d" % n for n in itertools.count())
            sent = []

            def send(count, pause=0):
                for payload in itertools.islice(payloads, count):
                    server.send(UE, payload)
                    sent.append(payload)
                    time.sleep(pause)

            session.idle()
            for placement in ("kernel", "user", "kernel", last):
                upf.place(placement)
                send(10)
                until(lambda: buffered(upf) == len(sent))
            session.expect_paging(session.paged_pdr)
            session.smf.expect_no_report()

            # These race the release, and must not overtake it.
            overtaken = taken_over()
            racer = threading.Thread(target=send, args=(100, 0.0002))
            racer.start()
            session.activate(bearer.gnb, 0x10)
            racer.join()
            packets = [inner(bearer.gnb.receive()) for _ in sent]
            arrived = [bytes(packet[UDP].payload) for packet in packets]
            # On a busy machine the watchdog may take a worker's queue, and so overtake its ring.
            in_order = list if taken_over() == overtaken else sorted
            same(in_order(arrived), in_order(sent))
            size = sum(map(len, packets))
            same(session.query(2)[2:], ((0, size), (0, len(sent))))


def a_buffer_waits_for_an_unresolved_base_station():
    def ignore_arp(mode):
        with inside("ran"), open("/proc/sys/net/ipv4/conf/ran0/arp_ignore", "w") as setting:
            setting.write(mode)

    with Upf(SETTINGS) as upf:
        session, bearer, server = attach()
        for _ in upf.placements():
            session.idle()
            # More than Linux keeps by default, and fewer than a veth takes at once.
            payloads = [b"%1200d" % n for n in range(200)]
            for count, payload in enumerate(payloads, 1):
                server.send(UE, payload)
                if count % 100 == 0:
                    until(lambda: buffered(upf) == count)
            session.expect_paging(session.paged_pdr)
            # The base station misses the first ARP request.
            ignore_arp("8")
            ip("upf", f"neighbour flush to {bearer.gnb.address}")
            before = upf.status()["upf"]["counts"].get("buffer.released", 0)
            session.activate(bearer.gnb, 0x10)
            until(lambda: upf.status()["upf"]["counts"].get("buffer.released") == before + 200)
            ignore_arp("0")
            for payload in payloads:
                bearer.expect(payload)
