"""Sessions in the shapes that the SMFs of Open5GS and of free5GC give them."""

import itertools

from scapy.contrib import pfcp as p

from smf import Session, group

ACCESS, CORE, CP_FUNCTION = 0, 1, 3


def pdr(number, precedence, far, source, match, more=(), kind=p.IE_CreatePDR):
    pdi = group(p.IE_PDI, p.IE_SourceInterface(interface=source), *match)
    head = [p.IE_PDR_Id(id=number), p.IE_Precedence(precedence=precedence)]
    return group(kind, *head, pdi, p.IE_FAR_Id(id=far), *more)


def far(number, *members, kind=p.IE_CreateFAR):
    return group(kind, p.IE_FAR_Id(id=number), *members)


def towards(interface, *members, kind=p.IE_ForwardingParameters):
    return group(kind, p.IE_DestinationInterface(interface=interface), *members)


def qer(number, qfi, kbps=None):
    rate = [p.IE_MBR(ul=kbps, dl=kbps)] if kbps else []
    members = [p.IE_QER_Id(id=number), p.IE_GateStatus(), *rate, p.IE_QFI(QFI=qfi)]
    return group(p.IE_CreateQER, *members)


def urr(number, *members):
    method = p.IE_MeasurementMethod(VOLUM=1)
    return group(p.IE_CreateURR, p.IE_URR_Id(id=number), method, *members)


def tunnel(address, teid):
    if ":" in address:
        return p.IE_OuterHeaderCreation(GTPUUDPIPV6=1, TEID=teid, ipv6=address)
    return p.IE_OuterHeaderCreation(GTPUUDPIPV4=1, TEID=teid, ipv4=address)


def flow(text, **fields):
    return p.IE_SDF_Filter(FD=1, flow_description=text, **fields)


class Open5gs(Session):
    """The UPF chooses the TEIDs, and the downlink buffers until the gNB is known."""

    SMF_TEID = 0x5F
    paged_pdr = 1
    FORWARD = p.IE_ApplyAction(FORW=1, extra_data=b"\0")
    BUFFER = p.IE_ApplyAction(BUFF=1, NOCP=1, extra_data=b"\0")
    REMOVAL = p.IE_OuterHeaderRemoval(header=6)
    SHARED_TEID = p.IE_FTEID(CH=1, CHID=1, V4=1, V6=1, choose_id=5)

    def __init__(self, smf, ipv4, ipv6=None, dnn="internet", threshold=100 << 20):
        self.network = network = p.IE_NetworkInstance(instance=dnn)
        self.downlink_fars = [1]
        ue = p.IE_UE_IP_Address(SD=1, V4=1, ipv4=ipv4, V6=bool(ipv6), ipv6=ipv6)
        qos, solicitations = p.IE_QER_Id(id=1), flow("permit out 58 from ff02::2/128 to assigned")
        uplink = [self.SHARED_TEID, network]
        rules = [
            pdr(1, 65535, 1, CORE, [network, ue], [p.IE_URR_Id(id=1), qos]),
            pdr(2, 65535, 2, ACCESS, [*uplink, p.IE_QFI(QFI=1)], [self.REMOVAL, qos]),
            pdr(3, 255, 1, CP_FUNCTION, [p.IE_FTEID(CH=1, V4=1, V6=1)], [self.REMOVAL]),
            pdr(4, 255, 3, ACCESS, [*uplink, solicitations], [self.REMOVAL]),
            far(1, self.BUFFER, p.IE_BAR_Id(id=1)),
            far(2, self.FORWARD, towards(CORE, network)),
            far(3, self.FORWARD, towards(CP_FUNCTION, tunnel(smf.address, self.SMF_TEID))),
            urr(
                1,
                p.IE_ReportingTriggers(volume_threshold=1, extra_data=b"\0"),
                p.IE_VolumeThreshold(TOVOL=1, total=threshold),
            ),
            qer(1, qfi=1, kbps=1_000_000),
            group(p.IE_Create_BAR, p.IE_BAR_Id(id=1)),
            p.IE_PDNType(pdn_type=3 if ipv6 else 1),
        ]
        super().__init__(smf, rules)
        self.teid = self.chosen[2].TEID

    def update(self, *members):
        self.modify(*(far(n, *members, kind=p.IE_UpdateFAR) for n in self.downlink_fars))

    def activate(self, gnb, teid, handover=False):
        marker = [p.IE_PFCPSMReqFlags(SNDEM=1)] if handover else []
        members = [self.network, tunnel(gnb.address, teid), *marker]
        self.update(self.FORWARD, towards(ACCESS, *members, kind=p.IE_UpdateForwardingParameters))

    def idle(self):
        self.update(self.BUFFER, p.IE_BAR_Id(id=1))

    def add_flow(self, text, qfi):
        """Its downlink PDR names no subscriber, and its uplink PDR only the filter's id."""
        both_ways = flow(text, BID=1, sdf_filter_id=1)
        by_id = p.IE_SDF_Filter(BID=1, sdf_filter_id=1)
        uplink, qos = [self.SHARED_TEID, self.network, by_id, p.IE_QFI(QFI=qfi)], p.IE_QER_Id(id=2)
        self.modify(
            pdr(5, 100, 4, CORE, [self.network, both_ways], [p.IE_URR_Id(id=2), qos]),
            pdr(6, 100, 5, ACCESS, uplink, [self.REMOVAL, qos]),
            far(4, self.BUFFER, p.IE_BAR_Id(id=1)),
            far(5, self.FORWARD, towards(CORE, self.network)),
            urr(2, p.IE_ReportingTriggers(extra_data=b"\0")),
            qer(2, qfi),
        )
        self.downlink_fars.append(4)


class Free5gc(Session):
    """The SMF chooses the TEID, ids run across sessions, and a PDR has two QERs and two URRs."""

    ids = itertools.count(1)
    FORWARD = p.IE_ApplyAction(FORW=1)
    # As plain text, which Scapy's own element cannot write.
    NETWORK = p.IE_NotImplemented(ietype=22, data=b"internet")

    def __init__(self, smf, ipv4, n3="192.0.2.1", kbps=1_000_000, threshold=1 << 40, period=3600):
        self.ue, self.n3, self.teid = ipv4, n3, next(self.ids)
        self.tunnel, self.marker, self.downlinks = [], [], []
        default, self.ambr = next(self.ids), next(self.ids)
        reporting = [
            p.IE_ReportingTriggers(periodic_reporting=1, volume_threshold=1),
            p.IE_MeasurementPeriod(period=period),
            p.IE_VolumeThreshold(ULVOL=1, DLVOL=1, uplink=threshold, downlink=threshold),
        ]
        rules = [
            *self.pair(255, [default, self.ambr]),
            urr(1, *reporting, p.IE_MeasurementInformation(MNOP=1, MBQE=1)),
            urr(2, *reporting, p.IE_MeasurementInformation(MNOP=1)),
            qer(default, qfi=9),
            qer(self.ambr, qfi=9, kbps=kbps),
            p.IE_PDNType(pdn_type=1),
        ]
        super().__init__(smf, rules)
        self.paged_pdr = self.downlinks[0][0]

    def pair(self, precedence, qers, *filters):
        """A PDR and a FAR each way. A PDR's id is its FAR's."""
        up, down = next(self.ids), next(self.ids)
        named = [p.IE_URR_Id(id=1), p.IE_URR_Id(id=2), *(p.IE_QER_Id(id=n) for n in qers)]
        source, destination = (p.IE_UE_IP_Address(SD=sd, V4=1, ipv4=self.ue) for sd in (0, 1))
        uplink = [p.IE_FTEID(V4=1, TEID=self.teid, ipv4=self.n3), self.NETWORK, source, *filters]
        downlink = (down, precedence, down, CORE, [self.NETWORK, destination, *filters], named)
        self.downlinks.append(downlink)
        return [
            pdr(up, precedence, up, ACCESS, uplink, [p.IE_OuterHeaderRemoval(header=0), *named]),
            pdr(*downlink),
            far(up, self.FORWARD, towards(CORE, self.NETWORK)),
            far(down, self.FORWARD, towards(ACCESS, self.NETWORK, *self.tunnel)),
        ]

    def update(self, action):
        members = [self.NETWORK, *self.tunnel, *self.marker]
        parameters = towards(ACCESS, *members, kind=p.IE_UpdateForwardingParameters)
        pdrs = (pdr(*downlink, kind=p.IE_UpdatePDR) for downlink in self.downlinks)
        fars = (far(n, action, parameters, kind=p.IE_UpdateFAR) for n, *_ in self.downlinks)
        self.modify(self.f_seid, *pdrs, *fars)

    def activate(self, gnb, teid, handover=False):
        self.tunnel = [tunnel(gnb.address, teid)]
        # Once set, it stays set.
        self.marker = [p.IE_PFCPSMReqFlags(SNDEM=1)] if handover else self.marker
        self.update(self.FORWARD)

    def idle(self):
        self.update(p.IE_ApplyAction(BUFF=1, NOCP=1))

    def add_flow(self, text, qfi):
        own = next(self.ids)
        self.modify(self.f_seid, *self.pair(100, [self.ambr, own], flow(text)), qer(own, qfi))
