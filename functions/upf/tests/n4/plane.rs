//! A data path that records, and holds the node to the contract of the trait.

use std::collections::BTreeMap;

use twinpath_upf::n4::*;
use twinpath_upf::rules::{Rules, Tunnel};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recorder {
    pub sessions: BTreeMap<Seid, Rules>,
    pub urrs: BTreeMap<(Seid, u32), (Usage, Watch)>,
    pub dropped: BTreeMap<(Seid, u32), Usage>,
    pub end_markers: Vec<(Tunnel, Option<u8>)>,
    pub discards: usize,
    pub installs: usize,
    /// Installing this session fails.
    pub no_room_for: Option<Seid>,
    pub unsettled: Option<Seid>,
}

impl UserPlane for Recorder {
    fn install(
        &mut self,
        seid: Seid,
        rules: &Rules,
        buffered: Buffered,
    ) -> Result<(), NoResources> {
        if self.no_room_for == Some(seid) {
            return Err(NoResources);
        }
        assert_eq!(self.unsettled.replace(seid), None);
        assert!(rules.pdrs.is_sorted_by_key(|pdr| pdr.precedence));
        for pdr in &rules.pdrs {
            assert!(usize::from(pdr.far) < rules.fars.len() && pdr.teid != Some(0));
            assert!(
                pdr.qers
                    .iter()
                    .all(|&at| usize::from(at) < rules.qers.len())
            );
            assert!(
                pdr.urrs
                    .iter()
                    .all(|&at| usize::from(at) < rules.urrs.len())
            );
        }
        for urr in &rules.urrs {
            self.urrs
                .entry((seid, urr.id))
                .or_insert((Usage::default(), Watch::NONE));
        }
        self.sessions.insert(seid, rules.clone());
        self.installs += 1;
        self.discards += usize::from(buffered == Buffered::Discard);
        Ok(())
    }

    fn remove(&mut self, seid: Seid) {
        assert_eq!(self.unsettled.replace(seid), None);
        self.sessions.remove(&seid).expect("a live session");
    }

    fn usage(&mut self, seid: Seid, urr: u32) -> Usage {
        self.urrs[&(seid, urr)].0
    }

    fn dropped(&mut self, seid: Seid, urr: u32) -> Usage {
        self.dropped.get(&(seid, urr)).copied().unwrap_or_default()
    }

    fn watch(&mut self, seid: Seid, urr: u32, watch: Watch) {
        self.urrs.get_mut(&(seid, urr)).expect("a live URR").1 = watch;
    }

    fn settle(&mut self, seid: Seid) {
        assert_eq!(self.unsettled.take(), Some(seid));
        let live = self
            .sessions
            .get(&seid)
            .map_or(&[][..], |rules| &rules.urrs);
        self.urrs
            .retain(|&(owner, id), _| owner != seid || live.iter().any(|urr| urr.id == id));
    }

    fn end_marker(&mut self, tunnel: Tunnel, qfi: Option<u8>) {
        self.end_markers.push((tunnel, qfi));
    }
}

impl Lasting for Recorder {
    fn places(&self, seid: Seid) -> Vec<u32> {
        vec![seid.slot() as u32]
    }

    fn reclaim(&mut self, sessions: &[Claim], _: &[std::net::IpAddr]) -> Result<(), Unfit> {
        assert!(sessions.iter().all(|it| it.places == self.places(it.seid)));
        self.sessions = (sessions.iter().map(|it| (it.seid, it.rules.clone()))).collect();
        Ok(())
    }
}
