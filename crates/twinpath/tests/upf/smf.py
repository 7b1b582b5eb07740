"""An SMF's end of PFCP. Scapy writes and reads every message."""

import collections
import struct

from scapy.contrib import pfcp as p

from rig import same, udp, waiting

ACCEPTED, NO_SUCH_SESSION = 1, 65
STAMP = p.IE_RecoveryTimeStamp(timestamp=3_900_000_000)

Usage = collections.namedtuple("Usage", "urr triggers bytes packets")


def group(kind, *members):
    return kind(IE_list=list(members))


def every(parent, kind):
    return [member for member in parent.IE_list if type(member) is kind]


def one(parent, kind):
    (member,) = every(parent, kind)
    return member


def usage(message, before_qos=False):
    """The usage reports of a message. Bytes and packets are pairs: uplink, downlink."""
    kinds = (p.IE_UsageReport_SMR, p.IE_UsageReport_SDR, p.IE_UsageReport_SRR)
    found = []
    for report in (member for member in message.IE_list if type(member) in kinds):
        if any(marks.UBE for marks in every(report, p.IE_UsageInformation)) != before_qos:
            continue
        trigger, volume = one(report, p.IE_UsageReportTrigger), one(report, p.IE_VolumeMeasurement)
        same((trigger.length, volume.total), (3, volume.uplink + volume.downlink))
        names = {name for name, value in trigger.fields.items() if name.isupper() and value}
        # Packet counts are newer than Scapy's edition of the specification.
        packets = struct.unpack("!QQQ", volume.extra_data)[1:] if volume.extra_data else None
        urr = one(report, p.IE_URR_Id).id
        found.append(Usage(urr, names, (volume.uplink, volume.downlink), packets))
    return sorted(found, key=lambda report: report.urr)


class Smf:
    def __init__(self, address, upf, namespace):
        self.address, self.upf = address, (upf, 8805)
        self.socket = udp(namespace, address, 8805)
        self.node_id = p.IE_NodeId(id_type="IPv4", ipv4=address)
        self.sequence = self.seid = 0
        self.reports = collections.deque()
        self.reported = set()

    def send(self, kind, members, seid=None):
        self.sequence += 1
        header = p.PFCP(S=seid is not None, seid=seid, seq=self.sequence)
        self.socket.sendto(bytes(header / group(kind, *members)), self.upf)

    def take(self, data, source):
        """Answers a request as an SMF would; returns a response."""
        # Open5GS knows a UPF by its address and port.
        same(source, self.upf)
        message = p.PFCP(data)
        if p.PFCPHeartbeatRequest in message:
            answer = p.PFCP(S=0) / group(p.PFCPHeartbeatResponse, STAMP)
        elif p.PFCPSessionReportRequest in message:
            if message.seq not in self.reported:
                self.reports.append(message)
            self.reported.add(message.seq)
            answer = p.PFCP(S=1, seid=self.upf_seid)
            answer /= group(p.PFCPSessionReportResponse, p.IE_Cause(cause=ACCEPTED))
        else:
            return message
        answer.seq = message.seq
        self.socket.sendto(bytes(answer), self.upf)
        return None

    def request(self, kind, members, seid=None, cause=ACCEPTED):
        self.send(kind, members, seid)
        while (response := self.take(*self.socket.recvfrom(65535))) is None:
            pass
        same(response.seq, self.sequence)
        if cause:
            assert one(response, p.IE_Cause).cause == cause, response.show(dump=True)
        return response

    def associate(self):
        response = self.request(p.PFCPAssociationSetupRequest, [self.node_id, STAMP])
        same(one(response, p.IE_NodeId).ipv4, self.upf[0])
        same(one(response, p.IE_UPFunctionFeatures).FTUP, 1)
        return self

    def heartbeat(self):
        response = self.request(p.PFCPHeartbeatRequest, [STAMP], cause=None)
        return one(response, p.IE_RecoveryTimeStamp).timestamp

    def report(self):
        while not self.reports:
            same(self.take(*self.socket.recvfrom(65535)), None)
        return self.reports.popleft()

    def expect_no_report(self):
        # The answer to this follows whatever the UPF had to say before.
        self.heartbeat()
        for arrival in waiting(self.socket):
            self.take(*arrival)
        same(list(self.reports), [])


class Session:
    def __init__(self, smf, members):
        smf.seid += 1
        self.smf, self.own_seid = smf, smf.seid
        self.f_seid = p.IE_FSEID(v4=1, seid=self.own_seid, ipv4=smf.address)
        members = [smf.node_id, self.f_seid, *members]
        response = smf.request(p.PFCPSessionEstablishmentRequest, members, seid=0)
        same((response.seid, one(response, p.IE_NodeId).ipv4), (self.own_seid, smf.upf[0]))
        self.seid = one(response, p.IE_FSEID).seid
        # The F-TEIDs that the UPF chose, by PDR.
        self.chosen = {}
        self.note(response)

    def note(self, response):
        self.smf.upf_seid = self.seid
        for created in every(response, p.IE_CreatedPDR):
            self.chosen[one(created, p.IE_PDR_Id).id] = one(created, p.IE_FTEID)

    def modify(self, *members):
        response = self.smf.request(p.PFCPSessionModificationRequest, members, self.seid)
        same(response.seid, self.own_seid)
        self.note(response)
        return response

    def query(self, urr, before_qos=False):
        (report,) = usage(self.modify(group(p.IE_QueryURR, p.IE_URR_Id(id=urr))), before_qos)
        same((report.urr, report.triggers), (urr, {"IMMER"}))
        return report

    def report(self):
        report = self.smf.report()
        same(report.seid, self.own_seid)
        return report

    def expect_paging(self, pdr):
        report = self.report()
        same(one(report, p.IE_ReportType).DLDR, 1)
        same(one(one(report, p.IE_DownlinkDataReport), p.IE_PDR_Id).id, pdr)

    def delete(self):
        """Returns the last usage reports."""
        reports = usage(self.smf.request(p.PFCPSessionDeletionRequest, [], self.seid))
        assert all(report.triggers == {"TERMR"} for report in reports), reports
        self.smf.request(p.PFCPSessionDeletionRequest, [], self.seid, cause=NO_SUCH_SESSION)
        return reports
