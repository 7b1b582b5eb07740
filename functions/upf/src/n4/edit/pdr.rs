//! The IEs of packet detection rules.

use twinpath_pfcp::ie::{self, Addresses, FTeid, FailedRule, OuterHeaderRemoval};
use twinpath_pfcp::{Cause, Error, Group, IeType};

use super::{Editor, Place, interface};
use crate::n4::draft::DraftPdr;
use crate::n4::flows::{self, Flows, Listed};
use crate::rules::{Interface, MAX_FILTERS, MAX_PDRS, Subscriber};

impl Editor<'_> {
    fn pdr_at(&self, ies: Group) -> Result<Place<u16>, Error> {
        let ids = self.draft.pdrs.iter().map(|pdr| pdr.id);
        Ok(Place::find(
            ids,
            ies.require::<ie::PdrId>()?.0,
            FailedRule::Pdr,
        ))
    }

    pub(super) fn remove_pdr(&mut self, ies: Group) -> Result<(), Error> {
        self.draft.pdrs.remove(self.pdr_at(ies)?.existing()?);
        Ok(())
    }

    pub(super) fn create_pdr(&mut self, ies: Group) -> Result<(), Error> {
        let id = self
            .pdr_at(ies)?
            .vacant(MAX_PDRS, "a session holds at most 64 PDRs")?;
        if !ies.has(IeType::PDI) {
            return Err(Error::missing(IeType::PDI));
        }
        if !ies.has(IeType::FAR_ID) {
            let why = "a PDR needs a FAR, as there are no predefined rules";
            return Err(Error::in_ie(
                Cause::CONDITIONAL_IE_MISSING,
                IeType::FAR_ID,
                why,
            ));
        }
        self.draft.pdrs.push(DraftPdr {
            id,
            // Sxa has none.
            precedence: u32::MAX,
            source: Interface::Access,
            teid: None,
            network: None,
            subscriber: Subscriber::default(),
            qfis: 0,
            flows: Flows::Any,
            remove_tunnel: false,
            remove_container: false,
            far: 0,
            qers: Vec::new(),
            urrs: Vec::new(),
        });
        self.update_pdr(ies)
    }

    pub(super) fn update_pdr(&mut self, ies: Group) -> Result<(), Error> {
        let at = self.pdr_at(ies)?.existing()?;
        if let Some(ie::FarId(id)) = ies.get()? {
            self.draft.pdrs[at].far = id;
        }
        if let Some(pdi) = ies.group(IeType::PDI)? {
            self.set_pdi(at, pdi)?;
        }
        let pdr = &mut self.draft.pdrs[at];
        let fail = |why| Err(Error::in_rule(FailedRule::Pdr(pdr.id), why));
        if ies.has(IeType::ACTIVATE_PREDEFINED_RULES) {
            return fail("there are no predefined rules");
        }
        if let Some(OuterHeaderRemoval {
            description,
            container,
        }) = ies.get()?
        {
            use OuterHeaderRemoval as Kind;
            if !matches!(
                description,
                Kind::GTPU_IPV4 | Kind::GTPU_IPV6 | Kind::GTPU_IP
            ) {
                return fail("only GTP-U headers can be removed");
            }
            (pdr.remove_tunnel, pdr.remove_container) = (true, container);
        }
        if let Some(ie::Precedence(precedence)) = ies.get()? {
            pdr.precedence = precedence;
        }
        // A list, where there is one, is complete.
        if ies.has(IeType::QER_ID) {
            let ids = ies.all().map(|id| id.map(|ie::QerId(id)| id));
            pdr.qers = ids.collect::<Result<_, _>>()?;
        }
        if ies.has(IeType::URR_ID) {
            let ids = ies.all().map(|id| id.map(|ie::UrrId(id)| id));
            pdr.urrs = ids.collect::<Result<_, _>>()?;
        }
        Ok(())
    }

    /// The specification has a new PDI replace the old one. Both SMFs leave out what they mean
    /// to keep, so only the filters go when they are absent.
    fn set_pdi(&mut self, at: usize, pdi: Group) -> Result<(), Error> {
        let id = self.draft.pdrs[at].id;
        let fail = |why| Error::in_rule(FailedRule::Pdr(id), why);
        if pdi.has(IeType::TRAFFIC_ENDPOINT_ID) || pdi.has(IeType::ETHERNET_PACKET_FILTER) {
            return Err(fail(
                "traffic endpoints and Ethernet filters are not supported",
            ));
        }
        let source = interface(pdi.require::<ie::SourceInterface>()?.0).map_err(fail)?;
        self.draft.pdrs[at].source = source;
        let teid = pdi.get()?.map(|f_teid| self.teid(at, f_teid)).transpose()?;
        let network = self.network(pdi)?;
        let flows = self.flows(at, pdi)?;
        let subscriber = subscriber(pdi, fail)?;
        let qfis = pdi
            .all()
            .try_fold(0, |set, qfi| qfi.map(|ie::Qfi(qfi)| set | (1u64 << qfi)))?;

        let pdr = &mut self.draft.pdrs[at];
        pdr.teid = teid.or(pdr.teid);
        pdr.network = network.or(pdr.network);
        pdr.flows = flows;
        if subscriber != Subscriber::default() {
            pdr.subscriber = subscriber;
        }
        if qfis != 0 {
            // QFI 0 stands for none.
            pdr.qfis = qfis & !1;
        }
        Ok(())
    }

    fn flows(&self, at: usize, pdi: Group) -> Result<Flows, Error> {
        let pdr = &self.draft.pdrs[at];
        let fail = |why| Error::in_rule(FailedRule::Pdr(pdr.id), why);
        if let Some(ie::ApplicationId(id)) = pdi.get()? {
            let unchanged = matches!(&pdr.flows, Flows::Application(old) if **old == *id);
            return if pdi.has(IeType::SDF_FILTER) {
                Err(fail("it has both an application id and SDF filters"))
            } else if unchanged || self.catalog.get(id).is_some() {
                Ok(Flows::Application(id.into()))
            } else {
                Err(fail(
                    "neither PFD management nor the configuration defines its application",
                ))
            };
        }
        let (mut listed, mut total) = (Vec::new(), 0);
        for sdf in pdi.all() {
            let one = Listed::new(&sdf?).ok_or(fail(flows::TOO_MANY))?;
            total += one.filters.len().max(1);
            if total > MAX_FILTERS {
                return Err(fail(flows::TOO_MANY));
            }
            listed.push(one);
        }
        Ok(if total == 0 {
            Flows::Any
        } else {
            Flows::Listed(listed)
        })
    }

    fn teid(&mut self, at: usize, f_teid: FTeid) -> Result<u32, Error> {
        let pdr = self.draft.pdrs[at].id;
        let (ipv4, ipv6, id) = match f_teid {
            FTeid::Given { teid: 0, .. } => {
                let why = "TEID 0 is kept for signalling";
                return Err(Error::in_ie(Cause::IE_INCORRECT, IeType::F_TEID, why));
            }
            FTeid::Given { teid, .. } => return Ok(teid),
            FTeid::Choose { ipv4, ipv6, id } => (ipv4 || !ipv6, ipv6 || !ipv4, id),
        };
        let asked = |ours: Addresses| Addresses {
            ipv4: ours.ipv4.filter(|_| ipv4),
            ipv6: ours.ipv6.filter(|_| ipv6),
        };
        // 5.5.3: the source interface tells which interface the F-TEID is for.
        let is_n9 = self.draft.pdrs[at].source == Interface::Core;
        let n9 = Some(asked(self.settings.n9)).filter(|it| is_n9 && *it != Addresses::default());
        let addresses = n9.unwrap_or(asked(self.settings.n3));
        if addresses == Addresses::default() {
            let why = "the UPF has no N3 address in the family that is asked for";
            return Err(Error::in_ie(
                Cause::INVALID_F_TEID_ALLOCATION,
                IeType::F_TEID,
                why,
            ));
        }
        let known = self
            .draft
            .chosen
            .iter()
            .find(|(known, _)| Some(*known) == id);
        let teid = known.map(|&(_, teid)| teid);
        let teid = teid
            .or_else(|| id.and(self.restored_teid(at)))
            .unwrap_or_else(|| {
                let in_draft = |teid| self.draft.pdrs.iter().any(|pdr| pdr.teid == Some(teid));
                self.store.free_teid(in_draft)
            });
        if known.is_none() {
            self.draft.chosen.extend(id.map(|id| (id, teid)));
        }
        self.effects.created.retain(|&(other, _)| other != pdr);
        self.effects
            .created
            .push((pdr, FTeid::Given { teid, addresses }));
        Ok(teid)
    }

    /// What a CHOOSE ID from before a restoration stands for. Open5GS has one for the tunnel that
    /// all the flows' uplink shares, and tells the base station of no other.
    fn restored_teid(&self, at: usize) -> Option<u32> {
        let draft = &self.draft;
        let is_uplink = |pdr: &DraftPdr| {
            let far = draft.fars.iter().find(|far| far.rule.id == pdr.far);
            let to = far.and_then(|far| far.destination);
            pdr.source == Interface::Access && matches!(to, None | Some(Interface::Core))
        };
        let mut shared = draft.pdrs.iter().filter(|pdr| is_uplink(pdr));
        let teid = shared.find_map(|pdr| pdr.teid)?;
        let has_id = draft.chosen.iter().any(|&(_, chosen)| chosen == teid);
        (draft.restored && is_uplink(&draft.pdrs[at]) && !has_id).then_some(teid)
    }
}

/// The source-or-destination flag is not heeded: free5GC has sent it clear on the downlink.
fn subscriber(pdi: Group, fail: impl Fn(&'static str) -> Error) -> Result<Subscriber, Error> {
    pdi.all().try_fold(Subscriber::default(), |all, ue| {
        let ue: ie::UeIpAddress = ue?;
        let Addresses { ipv4, ipv6 } = ue.addresses;
        if ue.choose {
            Err(fail("the UPF does not allocate subscribers' addresses"))
        } else if ipv6.is_some() && ue.prefix_length.is_some_and(|length| length != 64) {
            Err(fail("a subscriber's IPv6 prefix must be a /64"))
        } else if all.ipv4.and(ipv4).is_some() || all.ipv6.and(ipv6).is_some() {
            Err(fail("a PDR has at most one address of each family"))
        } else {
            // An unspecified address is one that is yet to be assigned, and nobody's to own.
            Ok(Subscriber {
                ipv4: all.ipv4.or(ipv4.filter(|it| !it.is_unspecified())),
                ipv6: all.ipv6.or(ipv6.filter(|it| !it.is_unspecified())),
            })
        }
    })
}
