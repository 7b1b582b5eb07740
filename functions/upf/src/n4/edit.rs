//! Applying the Create, Update and Remove IEs of a request to a draft (7.5.2, 7.5.4).

mod pdr;
mod unused;

use twinpath_pfcp::ie::{self, ApplyAction, FTeid, FailedRule, GateStatus, ModificationFlags};
use twinpath_pfcp::{Cause, Error, Group, IeType};

use super::draft::{Catalog, Draft, DraftFar};
use super::meter::Provision;
use super::store::Store;
use super::{Buffered, Settings};
use crate::rules::{
    Action, Far, Interface, MAX_FARS, MAX_QERS, MAX_URRS, NetworkIndex, Qer, Tunnel, Urr,
};

/// What a request calls for besides new rules.
#[derive(Default)]
pub(super) struct Effects {
    /// The F-TEIDs that were chosen, by PDR id.
    pub created: Vec<(u16, FTeid)>,
    /// The FARs whose old tunnels are to get end markers.
    pub switched: Vec<u32>,
    /// The FARs that were told to notify, which starts an idle period.
    pub idle: Vec<u32>,
    pub removed_urrs: Vec<u32>,
    pub queried_urrs: Vec<u32>,
    pub query_reference: Option<ie::QueryUrrReference>,
    pub provisions: Vec<(u32, Provision)>,
    flags: ModificationFlags,
}

impl Effects {
    pub fn buffered(&self) -> Buffered {
        if self.flags.has(ModificationFlags::DROBU) {
            Buffered::Discard
        } else {
            Buffered::Keep
        }
    }

    pub fn queries(&self, urr: u32) -> bool {
        self.flags.has(ModificationFlags::QAURR) || self.queried_urrs.contains(&urr)
    }
}

pub(super) struct Editor<'a> {
    pub settings: &'a Settings,
    pub store: &'a Store,
    pub catalog: Catalog<'a>,
    pub draft: Draft,
    pub effects: Effects,
}

type Step<'a> = fn(&mut Editor<'a>, Group) -> Result<(), Error>;

impl<'a> Editor<'a> {
    /// The order of the IEs in the request means nothing.
    pub fn apply(&mut self, request: Group) -> Result<(), Error> {
        self.effects.flags = request.get()?.unwrap_or_default();
        self.effects.query_reference = request.get()?;
        self.run(
            request,
            &[
                (IeType::QUERY_URR, Self::query_urr),
                (IeType::REMOVE_PDR, Self::remove_pdr),
                (IeType::REMOVE_FAR, Self::remove_far),
                (IeType::REMOVE_QER, Self::remove_qer),
                (IeType::REMOVE_URR, Self::remove_urr),
                (IeType::REMOVE_BAR, Self::remove_bar),
            ],
        )?;
        let old_qers = self.draft.qers.len();
        self.run(
            request,
            &[
                (IeType::CREATE_FAR, Self::create_far),
                (IeType::CREATE_QER, Self::create_qer),
                (IeType::CREATE_URR, Self::create_urr),
                (IeType::CREATE_BAR, Self::create_bar),
            ],
        )?;
        // 6.3.3.3: a removed rule leaves the PDRs that name it, unless it was created anew.
        let Draft {
            pdrs, qers, urrs, ..
        } = &mut self.draft;
        for pdr in pdrs {
            pdr.qers.retain(|&id| qers.iter().any(|qer| qer.id == id));
            pdr.urrs.retain(|&id| urrs.iter().any(|urr| urr.id == id));
        }
        self.run(
            request,
            &[
                (IeType::CREATE_PDR, Self::create_pdr),
                (IeType::UPDATE_PDR, Self::update_pdr),
                (IeType::UPDATE_FAR, Self::update_far),
                (IeType::UPDATE_QER, Self::update_qer),
                (IeType::UPDATE_URR, Self::update_urr),
                (IeType::UPDATE_BAR, Self::update_bar),
            ],
        )?;
        self.make_room(old_qers)
    }

    fn run(&mut self, request: Group, steps: &[(IeType, Step<'a>)]) -> Result<(), Error> {
        for &(kind, step) in steps {
            request
                .groups(kind)
                .try_for_each(|group| step(self, group?))?;
        }
        Ok(())
    }

    /// An instance that names no configured network is as good as none.
    fn network(&self, ies: Group) -> Result<Option<NetworkIndex>, Error> {
        Ok(ies
            .get()?
            .and_then(|name| self.settings.network_named(name)))
    }

    fn far_at(&self, ies: Group) -> Result<Place<u32>, Error> {
        let ids = self.draft.fars.iter().map(|far| far.rule.id);
        Ok(Place::find(
            ids,
            ies.require::<ie::FarId>()?.0,
            FailedRule::Far,
        ))
    }

    fn remove_far(&mut self, ies: Group) -> Result<(), Error> {
        self.draft.fars.remove(self.far_at(ies)?.existing()?);
        Ok(())
    }

    fn create_far(&mut self, ies: Group) -> Result<(), Error> {
        let id = self
            .far_at(ies)?
            .vacant(MAX_FARS, "a session holds at most 64 FARs")?;
        ies.require::<ApplyAction>()?;
        let parameters = ies.group(IeType::FORWARDING_PARAMETERS)?;
        if let Some(parameters) = parameters {
            parameters.require::<ie::DestinationInterface>()?;
        }
        let rule = Far {
            id,
            action: Action::Drop,
            notify: false,
            destination: Interface::Core,
            network: 0,
            tunnel: None,
            dscp: None,
        };
        self.draft.fars.push(DraftFar {
            rule,
            destination: None,
            network: None,
        });
        self.set_far(
            self.draft.fars.len() - 1,
            ies,
            parameters.unwrap_or_default(),
        )
    }

    fn update_far(&mut self, ies: Group) -> Result<(), Error> {
        let at = self.far_at(ies)?.existing()?;
        let parameters = ies
            .group(IeType::UPDATE_FORWARDING_PARAMETERS)?
            .unwrap_or_default();
        let before = self.draft.fars[at].rule.tunnel;
        self.set_far(at, ies, parameters)?;

        // free5GC leaves the flag set for good.
        let flags = self.effects.flags | parameters.get()?.unwrap_or_default();
        let far = &self.draft.fars[at].rule;
        if flags.has(ModificationFlags::SNDEM) && before != far.tunnel {
            self.effects.switched.push(far.id);
        }
        Ok(())
    }

    fn set_far(&mut self, at: usize, ies: Group, parameters: Group) -> Result<(), Error> {
        let network = self.network(parameters)?;
        let far = &mut self.draft.fars[at];
        let id = FailedRule::Far(far.rule.id);
        let fail = |why| Error::in_rule(id, why);
        if let Some(flags) = ies.get::<ApplyAction>()? {
            if flags.has(ApplyAction::DUPL) {
                return Err(fail("duplication is not supported"));
            }
            far.rule.action = action(flags)?;
            far.rule.notify = flags.has(ApplyAction::NOCP) && far.rule.action == Action::Buffer;
            (self.effects.idle).extend(far.rule.notify.then_some(far.rule.id));
        }
        if parameters.has(IeType::REDIRECT_INFORMATION) {
            return Err(fail("redirection is not supported"));
        }
        if let Some(ie::DestinationInterface(number)) = parameters.get()? {
            let destination = interface(number).map_err(fail)?;
            // A tunnel leads to one side only.
            if far.destination.is_some_and(|before| before != destination) {
                far.rule.tunnel = None;
            }
            far.destination = Some(destination);
        }
        far.network = network.or(far.network);
        if let Some(header) = parameters.get()? {
            far.rule.tunnel = Some(tunnel(header, self.settings).map_err(fail)?);
        }
        if let Some(ie::TransportLevelMarking { value, .. }) = parameters.get()? {
            far.rule.dscp = Some(value >> 2);
        }
        Ok(())
    }

    fn qer_at(&self, ies: Group) -> Result<Place<u32>, Error> {
        let ids = self.draft.qers.iter().map(|qer| qer.id);
        Ok(Place::find(
            ids,
            ies.require::<ie::QerId>()?.0,
            FailedRule::Qer,
        ))
    }

    fn remove_qer(&mut self, ies: Group) -> Result<(), Error> {
        if let Some(at) = self.unless_forgotten(self.qer_at(ies)?)? {
            self.draft.qers.remove(at);
        }
        Ok(())
    }

    fn create_qer(&mut self, ies: Group) -> Result<(), Error> {
        let id = self
            .qer_at(ies)?
            .vacant(2 * MAX_QERS, unused::TOO_MANY_QERS)?;
        ies.require::<GateStatus>()?;
        self.draft.qers.push(Qer {
            id,
            uplink_open: true,
            downlink_open: true,
            uplink_kbps: 0,
            downlink_kbps: 0,
            qfi: None,
            rqi: false,
            ppi: None,
        });
        self.update_qer(ies)
    }

    fn update_qer(&mut self, ies: Group) -> Result<(), Error> {
        let Some(at) = self.unless_forgotten(self.qer_at(ies)?)? else {
            return Ok(());
        };
        let qer = &mut self.draft.qers[at];
        if let Some(gates) = ies.get::<GateStatus>()? {
            qer.uplink_open = !gates.has(GateStatus::UPLINK_CLOSED | GateStatus::UPLINK_RESERVED);
            qer.downlink_open =
                !gates.has(GateStatus::DOWNLINK_CLOSED | GateStatus::DOWNLINK_RESERVED);
        }
        if let Some(mbr) = ies.get::<ie::Mbr>()? {
            (qer.uplink_kbps, qer.downlink_kbps) = (mbr.uplink_kbps, mbr.downlink_kbps);
        }
        if let Some(ie::Qfi(qfi)) = ies.get()? {
            qer.qfi = (qfi != 0).then_some(qfi);
        }
        if let Some(ie::Rqi(rqi)) = ies.get()? {
            qer.rqi = rqi != 0;
        }
        if let Some(ie::PagingPolicyIndicator(ppi)) = ies.get()? {
            qer.ppi = Some(ppi);
        }
        Ok(())
    }

    fn urr_at(&self, ies: Group) -> Result<Place<u32>, Error> {
        let ids = self.draft.urrs.iter().map(|urr| urr.id);
        Ok(Place::find(
            ids,
            ies.require::<ie::UrrId>()?.0,
            FailedRule::Urr,
        ))
    }

    fn query_urr(&mut self, ies: Group) -> Result<(), Error> {
        let at = self.unless_forgotten(self.urr_at(ies)?)?;
        (self.effects.queried_urrs).extend(at.map(|at| self.draft.urrs[at].id));
        Ok(())
    }

    fn remove_urr(&mut self, ies: Group) -> Result<(), Error> {
        let at = self.unless_forgotten(self.urr_at(ies)?)?;
        (self.effects.removed_urrs).extend(at.map(|at| self.draft.urrs.remove(at).id));
        Ok(())
    }

    fn create_urr(&mut self, ies: Group) -> Result<(), Error> {
        let id = self
            .urr_at(ies)?
            .vacant(2 * MAX_URRS, unused::TOO_MANY_URRS)?;
        ies.require::<ie::MeasurementMethod>()?;
        ies.require::<ie::ReportingTriggers>()?;
        self.draft.urrs.push(Urr {
            id,
            before_qos: false,
            inactive: false,
        });
        self.set_urr(self.draft.urrs.len() - 1, Provision::read(ies, false)?);
        Ok(())
    }

    fn update_urr(&mut self, ies: Group) -> Result<(), Error> {
        if let Some(at) = self.unless_forgotten(self.urr_at(ies)?)? {
            self.set_urr(at, Provision::read(ies, true)?);
        }
        Ok(())
    }

    fn set_urr(&mut self, at: usize, provision: Provision) {
        let urr = &mut self.draft.urrs[at];
        if let Some(information) = provision.information {
            urr.before_qos = information.has(ie::MeasurementInformation::MBQE);
            urr.inactive = information.has(ie::MeasurementInformation::INAM);
        }
        self.effects.provisions.push((urr.id, provision));
    }

    fn bar_at(&self, ies: Group) -> Result<Place<u8>, Error> {
        let ids = self.draft.bar.into_iter();
        Ok(Place::find(
            ids,
            ies.require::<ie::BarId>()?.0,
            FailedRule::Bar,
        ))
    }

    fn remove_bar(&mut self, ies: Group) -> Result<(), Error> {
        self.bar_at(ies)?.existing()?;
        (self.draft.bar, self.draft.buffer_packets) = (None, None);
        Ok(())
    }

    fn create_bar(&mut self, ies: Group) -> Result<(), Error> {
        self.draft.bar = Some(self.bar_at(ies)?.vacant(1, "a session holds one BAR")?);
        self.update_bar(ies)
    }

    fn update_bar(&mut self, ies: Group) -> Result<(), Error> {
        self.bar_at(ies)?.existing()?;
        if let Some(ie::SuggestedBufferingPackets(count)) = ies.get()? {
            self.draft.buffer_packets = Some(count.into());
        }
        Ok(())
    }
}

/// Where a rule id is among the rules of its kind.
struct Place<Id> {
    id: Id,
    rule: FailedRule,
    at: Option<usize>,
    rules: usize,
}

impl<Id: Copy + PartialEq> Place<Id> {
    fn find(
        mut ids: impl ExactSizeIterator<Item = Id>,
        id: Id,
        kind: fn(Id) -> FailedRule,
    ) -> Self {
        Self {
            id,
            rule: kind(id),
            rules: ids.len(),
            at: ids.position(|other| other == id),
        }
    }

    fn existing(self) -> Result<usize, Error> {
        self.at
            .ok_or(Error::in_rule(self.rule, "it does not exist"))
    }

    fn vacant(self, limit: usize, why: &'static str) -> Result<Id, Error> {
        match self.at {
            Some(_) => Err(Error::in_rule(self.rule, "it exists already")),
            None if self.rules >= limit => Err(Error::in_rule(self.rule, why)),
            None => Ok(self.id),
        }
    }
}

fn interface(number: u8) -> Result<Interface, &'static str> {
    match number {
        ie::interface::ACCESS => Ok(Interface::Access),
        ie::interface::CORE | ie::interface::LAN => Ok(Interface::Core),
        ie::interface::CP_FUNCTION => Ok(Interface::ControlPlane),
        _ => Err("its interface is not Access, Core, N6-LAN or the CP function"),
    }
}

fn action(flags: ApplyAction) -> Result<Action, Error> {
    match [ApplyAction::DROP, ApplyAction::FORW, ApplyAction::BUFF].map(|flag| flags.has(flag)) {
        [true, false, false] => Ok(Action::Drop),
        [false, true, false] => Ok(Action::Forward),
        [false, false, true] => Ok(Action::Buffer),
        _ => {
            let why = "exactly one of DROP, FORW and BUFF must be set";
            Err(Error::in_ie(Cause::IE_INCORRECT, IeType::APPLY_ACTION, why))
        }
    }
}

fn tunnel(header: ie::OuterHeaderCreation, settings: &Settings) -> Result<Tunnel, &'static str> {
    let ie::OuterHeaderCreation::GtpU { teid, addresses } = header else {
        return Err("only GTP-U headers can be created");
    };
    // A tunnel to the SMF may use the family of N4.
    let ours = settings.n3.iter().chain(settings.n9.iter());
    let mut ours = ours.chain(settings.n4.iter().copied());
    let address = ours.find_map(|our| addresses.iter().find(|far| far.is_ipv4() == our.is_ipv4()));
    let address = address.ok_or("the UPF has no address in the family of its tunnel")?;
    Ok(Tunnel { address, teid })
}
