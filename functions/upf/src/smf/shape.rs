//! The rules of a session, in each [`Shape`].

use twinpath_pfcp::ie::{
    self, ApplyAction, FTeid, Ie, MeasurementInformation as Information, OuterHeaderRemoval,
    ReportingTriggers as Triggers, interface,
};
use twinpath_pfcp::{Builder, IeType};

use super::{Shape, Smf, SmfSession};
use crate::rules::Tunnel;

/// PDRs and FARs, as Open5GS numbers them.
const DOWNLINK: u32 = 1;
pub(super) const UPLINK: u32 = 2;
const TO_SMF: u32 = 3;

impl SmfSession {
    fn is_open5gs(&self) -> bool {
        matches!(self.shape, Shape::Open5gs | Shape::Open5gs4g)
    }

    /// free5GC numbers PDRs, FARs and QERs across all the sessions of a UPF.
    fn id(&self, own: u32) -> u32 {
        match self.shape {
            Shape::Free5gc => (self.number.wrapping_sub(1) & 0x3fff) * 2 + own,
            _ => own,
        }
    }

    pub(super) fn pdr_id(&self, own: u32) -> u16 {
        self.id(own) as u16
    }

    pub(super) fn create_rules(&self, smf: &Smf, out: &mut Builder) {
        self.downlink_pdr(out, IeType::CREATE_PDR);
        self.uplink_pdr(out, smf);
        if self.is_open5gs() && self.remote.is_none() {
            out.group(IeType::CREATE_FAR, |out| {
                out.put(ie::FarId(DOWNLINK))
                    .put(ApplyAction::BUFF | ApplyAction::NOCP)
                    .put(ie::BarId(1));
            });
        } else {
            self.create_far(out, DOWNLINK, interface::ACCESS, self.remote);
        }
        self.create_far(out, UPLINK, interface::CORE, None);
        if self.is_open5gs() {
            self.router_solicitations(out, smf);
            out.group(IeType::CREATE_BAR, |out| {
                out.put(ie::BarId(1));
            });
        }
        self.create_qers(out);
        self.create_urrs(out);
        let families =
            u8::from(self.subscriber.ipv4.is_some()) + 2 * u8::from(self.subscriber.ipv6.is_some());
        out.put(ie::PdnType(families));
    }

    pub(super) fn update_downlink(
        &self,
        out: &mut Builder,
        action: ApplyAction,
        flags: Option<ie::ModificationFlags>,
    ) {
        let forwards = action.has(ApplyAction::FORW);
        if self.shape == Shape::Free5gc && forwards {
            self.downlink_pdr(out, IeType::UPDATE_PDR);
        }
        out.group(IeType::UPDATE_FAR, |out| {
            out.put(ie::FarId(self.id(DOWNLINK)));
            self.put_flags(out, action.0, IeType::APPLY_ACTION, 1);
            if self.is_open5gs() && !forwards {
                out.put(ie::BarId(1));
            } else {
                out.group(IeType::UPDATE_FORWARDING_PARAMETERS, |out| {
                    self.forwarding(out, interface::ACCESS, self.remote);
                    out.put_all(flags);
                });
            }
        });
    }

    /// free5GC follows an earlier release, in which these IEs had one octet less.
    fn put_flags(&self, out: &mut Builder, flags: u32, kind: IeType, earlier: usize) {
        let octets = earlier + usize::from(self.shape != Shape::Free5gc);
        out.raw(kind, &flags.to_le_bytes()[..octets]);
    }

    fn put_network(&self, out: &mut Builder) {
        let label = |label: &str| [&[label.len() as u8], label.as_bytes()].concat();
        let name = match self.shape {
            Shape::Free5gc => self.network.as_bytes().to_vec(),
            _ => self.network.split('.').flat_map(label).collect(),
        };
        out.put(ie::NetworkInstance(&name));
    }

    fn address(&self, destination: bool) -> ie::UeIpAddress {
        let (ipv4, ipv6) = (self.subscriber.ipv4, self.subscriber.ipv6);
        ie::UeIpAddress {
            addresses: ie::Addresses { ipv4, ipv6 },
            destination,
            ..Default::default()
        }
    }

    fn removal(&self) -> OuterHeaderRemoval {
        let description = match self.shape {
            Shape::Free5gc => OuterHeaderRemoval::GTPU_IPV4,
            _ => OuterHeaderRemoval::GTPU_IP,
        };
        OuterHeaderRemoval {
            description,
            container: false,
        }
    }

    fn pdr(&self, out: &mut Builder, own: u32, source: u8, pdi: impl FnOnce(&mut Builder)) {
        let last = self.is_open5gs() && own <= UPLINK;
        out.put(ie::PdrId(self.pdr_id(own)))
            .put(ie::Precedence(if last { 65535 } else { 255 }));
        out.group(IeType::PDI, |out| {
            self.put_network(out.put(ie::SourceInterface(source)));
            pdi(out);
        });
    }

    fn downlink_pdr(&self, out: &mut Builder, kind: IeType) {
        out.group(kind, |out| {
            self.pdr(out, DOWNLINK, interface::CORE, |out| {
                out.put(self.address(true));
            });
            self.name_rules(out, DOWNLINK);
        });
    }

    fn uplink_pdr(&self, out: &mut Builder, smf: &Smf) {
        let given = FTeid::Given {
            teid: self.number,
            addresses: smf.n3.into(),
        };
        out.group(IeType::CREATE_PDR, |out| {
            self.pdr(out, UPLINK, interface::ACCESS, |out| {
                match self.shape {
                    Shape::Open5gs => out.put(choose(Some(5))).put(ie::Qfi(Self::QFI)),
                    Shape::Open5gs4g => out.put(choose(Some(5))).put(self.address(false)),
                    Shape::Free5gc | Shape::Plain => out.put(given).put(self.address(false)),
                };
            });
            self.name_rules(out.put(self.removal()), UPLINK);
        });
    }

    fn name_rules(&self, out: &mut Builder, own: u32) {
        let (qers, urrs): (&[u32], &[u32]) = match self.shape {
            Shape::Free5gc => (&[2, 1], &[1, 2]),
            _ if self.is_open5gs() && own == UPLINK => (&[1], &[]),
            _ => (&[1], &[1]),
        };
        out.put(ie::FarId(self.id(own)))
            .put_all(qers.iter().map(|&own| ie::QerId(self.id(own))))
            .put_all(urrs.iter().map(|&id| ie::UrrId(id)));
    }

    /// Solicitations go to the SMF in one tunnel, and its advertisements come back in another.
    fn router_solicitations(&self, out: &mut Builder, smf: &Smf) {
        out.group(IeType::CREATE_PDR, |out| {
            self.pdr(out, 3, interface::CP_FUNCTION, |out| {
                out.put(choose(None));
            });
            out.put(self.removal()).put(ie::FarId(DOWNLINK));
        });
        out.group(IeType::CREATE_PDR, |out| {
            self.pdr(out, 4, interface::ACCESS, |out| {
                let flow = "permit out 58 from ff02::2/128 to assigned".parse().ok();
                out.put(choose(Some(5))).put(ie::SdfFilter {
                    flow,
                    ..Default::default()
                });
            });
            out.put(self.removal()).put(ie::FarId(TO_SMF));
        });
        let tunnel = Tunnel {
            address: smf.address,
            teid: self.number,
        };
        self.create_far(out, TO_SMF, interface::CP_FUNCTION, Some(tunnel));
    }

    fn create_far(&self, out: &mut Builder, own: u32, destination: u8, tunnel: Option<Tunnel>) {
        out.group(IeType::CREATE_FAR, |out| {
            out.put(ie::FarId(self.id(own)));
            self.put_flags(out, ApplyAction::FORW.0, IeType::APPLY_ACTION, 1);
            out.group(IeType::FORWARDING_PARAMETERS, |out| {
                self.forwarding(out, destination, tunnel)
            });
        });
    }

    fn forwarding(&self, out: &mut Builder, destination: u8, tunnel: Option<Tunnel>) {
        self.put_network(out.put(ie::DestinationInterface(destination)));
        out.put_all(tunnel.map(|tunnel| ie::OuterHeaderCreation::GtpU {
            teid: tunnel.teid,
            addresses: tunnel.address.into(),
        }));
    }

    fn create_qers(&self, out: &mut Builder) {
        let mbr = ie::Mbr {
            uplink_kbps: self.uplink_kbps,
            downlink_kbps: self.downlink_kbps,
        };
        let qfi = (self.shape != Shape::Open5gs4g).then_some(ie::Qfi(Self::QFI));
        let mut create = |own, mbr: Option<ie::Mbr>| {
            out.group(IeType::CREATE_QER, |out| {
                out.put(ie::QerId(self.id(own)))
                    .put(ie::GateStatus::default())
                    .put_all(mbr)
                    .put_all(qfi);
            });
        };
        create(1, Some(mbr));
        if self.shape == Shape::Free5gc {
            create(2, None);
        }
    }

    fn create_urrs(&self, out: &mut Builder) {
        let bytes = Some(self.threshold_bytes);
        let mut create = |id, information: Option<Information>, threshold| {
            out.group(IeType::CREATE_URR, |out| {
                out.put(ie::UrrId(id)).put(ie::MeasurementMethod::VOLUM);
                self.put_flags(out, Triggers::VOLTH.0, Triggers::TYPE, 2);
                out.put(ie::VolumeThreshold(threshold)).put_all(information);
            });
        };
        if self.shape == Shape::Free5gc {
            let each_way = ie::Volume {
                total: None,
                uplink: bytes,
                downlink: bytes,
            };
            create(1, Some(Information::MNOP | Information::MBQE), each_way);
            create(2, Some(Information::MNOP), each_way);
        } else {
            let packets = (self.shape == Shape::Plain).then_some(Information::MNOP);
            create(
                1,
                packets,
                ie::Volume {
                    total: bytes,
                    ..Default::default()
                },
            );
        }
    }
}

fn choose(id: Option<u8>) -> FTeid {
    FTeid::Choose {
        ipv4: true,
        ipv6: true,
        id,
    }
}
