//! One chain, built once for each engine. Whatever is asked of it, the two must agree.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::RangeInclusive;

use twinpath_balancer::service::{Backend, Service};
use twinpath_balancer::tables::{BackendState, Balancer, SOURCE_PORTS, Timeouts};
use twinpath_basic::{Demand, MacswapAction};
use twinpath_datapath::egress::{self, EgressPort, Host, Neighbours};
use twinpath_datapath::{
    Dataplane, Engine, Flow, FunctionInstance, Offline, Packet, PortOptions, Table, Verdict,
    seconds,
};
use twinpath_firewall::tables as firewall;
use twinpath_rules::rule::{Action, Rule};
use twinpath_testkit::engines;
pub use twinpath_testkit::engines::sized;

use crate::frames::Ip;
use crate::network;

pub const TIMEOUTS: Timeouts = Timeouts {
    tcp: 1000,
    udp: 100,
};
pub const SECOND_NS: u64 = 1_000_000_000;

#[derive(Clone)]
pub enum Stage {
    Firewall(Vec<Rule>),
    Balancer(Vec<Service>),
    Router,
    Macswap(MacswapAction),
    Synthetic(Demand),
}

#[derive(Clone)]
pub struct Plan {
    pub chain: Vec<Stage>,
    pub max_sessions: u32,
    /// With any, the timeouts are the default ones, which are long enough for them.
    pub action_lines: usize,
    pub source_ports: RangeInclusive<u16>,
    /// Gives the chain the routes of [`network`], after this change to the port that it runs on.
    pub routes: Option<fn(&mut EgressPort)>,
    /// And this change to its host.
    pub host: fn(&mut Host),
    pub veth: bool,
}

impl Plan {
    /// Without routes, so that what is forwarded has the verdict `Bounce`, and its TTL and MACs.
    pub fn of(chain: impl Into<Vec<Stage>>) -> Self {
        Self {
            chain: chain.into(),
            max_sessions: 4096,
            action_lines: 0,
            source_ports: SOURCE_PORTS,
            routes: None,
            host: |_| (),
            veth: false,
        }
    }

    pub fn routed(self) -> Self {
        Self {
            routes: Some(|_| ()),
            ..self
        }
    }

    pub fn start(self) -> Twin {
        let engines = engines::engines();
        let sides = engines.iter().map(|&engine| Side::new(engine, &self));
        // Half way through a second, so that the tables' rounding does not matter.
        Twin {
            sides: sides.collect(),
            now_ns: SECOND_NS * 21 / 2,
            plan: self,
        }
    }
}

/// A balancer alone, with the first service of each kind.
pub fn balancing(backends: &[u8]) -> Plan {
    Plan::of([Stage::Balancer(network::services(backends))])
}

/// One engine, with tables of its own.
pub struct Side {
    pub engine: Engine,
    pub dataplane: Dataplane,
    /// Of the first balancer.
    pub sessions: Table,
    pub neighbours: Option<Neighbours>,
    pub offline: Offline,
    pub egress: FunctionInstance,
    pub functions: Vec<FunctionInstance>,
    balancers: Vec<Balancer>,
}

fn compile(
    dataplane: &Dataplane,
    plan: &Plan,
    sessions: &Table,
    old: &[Balancer],
) -> (Vec<FunctionInstance>, Vec<Balancer>) {
    let mut balancers = Vec::new();
    let instance = |stage: &Stage| match stage {
        Stage::Firewall(rules) => {
            let tracking =
                (rules.iter().any(|rule| rule.established)).then(|| firewall::Tracking {
                    connections: sessions.clone(),
                    opens: true,
                    timeouts: Default::default(),
                });
            let firewall = firewall::compile_with(dataplane, Action::Allow, rules, tracking);
            firewall.unwrap().instance().clone()
        }
        Stage::Balancer(services) => {
            let sessions = match balancers.is_empty() {
                true => sessions.clone(),
                false => dataplane.session_table(sessions.capacity() as u32).unwrap(),
            };
            let (ports, old) = (plan.source_ports.clone(), old.get(balancers.len()));
            let timeouts = match plan.action_lines {
                0 => TIMEOUTS,
                _ => Timeouts::default(),
            };
            let balancer =
                Balancer::compile_after(dataplane, services, timeouts, ports, sessions, old)
                    .unwrap();
            let instance = balancer.instance().clone();
            balancers.push(balancer);
            instance
        }
        Stage::Router => twinpath_basic::router(dataplane).unwrap(),
        Stage::Macswap(action) => twinpath_basic::macswap(dataplane, *action).unwrap(),
        Stage::Synthetic(demand) => twinpath_basic::synthetic(dataplane, *demand).unwrap(),
    };
    (plan.chain.iter().map(instance).collect(), balancers)
}

fn load(
    dataplane: &Dataplane,
    engine: Engine,
    plan: &Plan,
    functions: &[FunctionInstance],
    egress: &FunctionInstance,
) -> Offline {
    let port = PortOptions {
        veth: plan.veth,
        ..PortOptions::default()
    };
    Offline::with_egress(dataplane, engine, port, functions, egress)
        .unwrap_or_else(|error| panic!("{error}"))
}

impl Side {
    fn new(engine: Engine, plan: &Plan) -> Self {
        let dataplane = engines::dataplane(&[engine], network::PORTS.into(), 1);
        let sessions = dataplane.session_table(plan.max_sessions).unwrap();
        let sessions = sessions.with_action_lines(plan.action_lines).unwrap();
        let (egress, neighbours) = plan
            .routes
            .map(|adjust| network::routed(&dataplane, adjust, plan.host))
            .unzip();
        let egress = egress.unwrap_or_else(|| egress::offline(&dataplane).unwrap());
        let (functions, balancers) = compile(&dataplane, plan, &sessions, &[]);
        let offline = load(&dataplane, engine, plan, &functions, &egress);
        Self {
            engine,
            dataplane,
            sessions,
            neighbours,
            offline,
            functions,
            balancers,
            egress,
        }
    }

    pub fn send(&mut self, ip: &Ip) -> (Verdict, Vec<u8>) {
        engines::run(&mut self.offline, vec![ip.frame().into()]).remove(0)
    }

    /// Every counter that is not zero, by its name, and whether it is a reason for drops.
    pub fn counters(&self) -> BTreeMap<&'static str, (u64, bool)> {
        let stages = self.functions.iter().chain([&self.egress]);
        let named = stages
            .flat_map(|stage| stage.counters(0))
            .map(|c| (c.name, c.value, c.drops));
        let faults = self.dataplane.totals(0, self.engine).faults;
        let mut all = BTreeMap::new();
        for (name, value, drops) in named.chain(faults.iter().map(|&(name, n)| (name, n, true))) {
            if value > 0 {
                all.entry(name).or_insert((0, drops)).0 += value;
            }
        }
        all
    }
}

pub struct Twin {
    pub sides: Vec<Side>,
    pub now_ns: u64,
    plan: Plan,
}

impl Twin {
    /// What every engine answers.
    #[track_caller]
    pub fn agreed<T: PartialEq + Debug>(&self, ask: impl FnMut(&Side) -> T) -> T {
        engines::agreed(self.sides.iter().map(ask))
    }

    pub fn wait(&mut self, seconds: u32) {
        self.now_ns += u64::from(seconds) * SECOND_NS;
    }

    #[track_caller]
    pub fn run(&mut self, packets: &[Packet]) -> Vec<(Verdict, Vec<u8>)> {
        let run = |side: &mut Side| engines::run(&mut side.offline, packets.to_vec());
        let mut results: Vec<Vec<_>> = self.sides.iter_mut().map(run).collect();
        let last = results.pop().unwrap();
        for other in results {
            for ((kernel, user), input) in other.iter().zip(&last).zip(packets) {
                assert_eq!(kernel, user, "the engines differ on {input:02x?}");
            }
        }
        last
    }

    #[track_caller]
    pub fn send_frame(&mut self, bytes: Vec<u8>) -> (Verdict, Vec<u8>) {
        self.run(&[Packet {
            bytes,
            missing: 0,
            now_ns: self.now_ns,
        }])
        .remove(0)
    }

    #[track_caller]
    pub fn expect(&mut self, input: &Ip, verdict: Verdict, output: &Ip) {
        assert_eq!(
            self.send_frame(input.frame()),
            (verdict, output.frame()),
            "{input:?}"
        );
    }

    /// Without routes.
    #[track_caller]
    pub fn translates(&mut self, input: &Ip, output: &Ip) {
        self.expect(input, Verdict::Bounce, output);
    }

    #[track_caller]
    pub fn passes(&mut self, input: &Ip) {
        self.expect(input, Verdict::Linux, input);
    }

    /// Checks too that the drop is counted once, and for this reason alone.
    #[track_caller]
    pub fn drops_frame(&mut self, frame: Vec<u8>, reason: &'static str) {
        let mut expected = self.drops_by_reason();
        *expected.entry(reason).or_default() += 1;
        assert_eq!(
            self.send_frame(frame.clone()).0,
            Verdict::Drop,
            "{reason}: {frame:02x?}"
        );
        assert_eq!(self.drops_by_reason(), expected, "{frame:02x?}");
    }

    #[track_caller]
    pub fn drops(&mut self, input: &Ip, reason: &'static str) {
        self.drops_frame(input.frame(), reason);
    }

    #[track_caller]
    pub fn count(&self, name: &str) -> u64 {
        self.agreed(Side::counters)
            .get(name)
            .map_or(0, |counter| counter.0)
    }

    pub fn drops_by_reason(&self) -> BTreeMap<&'static str, u64> {
        let counters = self.agreed(Side::counters).into_iter();
        counters
            .filter_map(|(name, (value, drops))| drops.then_some((name, value)))
            .collect()
    }

    /// The packets that were dropped, passed and forwarded.
    pub fn totals(&self) -> [u64; 3] {
        let totals = self.agreed(|side| side.dataplane.totals(0, side.engine));
        [totals.dropped, totals.passed, totals.forwarded]
    }

    /// The flow that the session of `request` turns it into.
    #[track_caller]
    pub fn session(&self, request: Flow) -> Option<Flow> {
        let found = |side: &Side| side.sessions.get(&request.into(), seconds(self.now_ns));
        self.agreed(|side| found(side).map(|entry| Flow::from(entry.reverse_key()).reverse()))
    }

    pub fn session_count(&self) -> usize {
        self.agreed(|side| side.sessions.entries(seconds(self.now_ns)).count())
    }

    /// Replaces the chain with what `make` gives for each engine.
    pub fn set_chain(&mut self, mut make: impl FnMut(&Side) -> Vec<FunctionInstance>) {
        for side in &mut self.sides {
            side.functions = make(side);
            side.offline = load(
                &side.dataplane,
                side.engine,
                &self.plan,
                &side.functions,
                &side.egress,
            );
        }
    }

    /// Gives the first balancer's backends these states. Gives the flows that moved.
    pub fn steer(&self, state: impl Fn(&Backend) -> BackendState) -> usize {
        self.agreed(|side| {
            let balancer = &side.balancers[0];
            match balancer.steer(|_, backend| state(backend)).must_move {
                true => balancer.move_flows(seconds(self.now_ns)),
                false => 0,
            }
        })
    }

    /// Gives the first balancer other backends, as a command does. False if they do not fit.
    pub fn edit(&mut self, services: &[Service]) -> bool {
        let fits = self.sides.iter_mut().map(|side| {
            let edited = side.balancers[0].with_backends(services)?;
            edited.steer(|_, _| BackendState::default());
            side.balancers[0] = edited;
            Some(())
        });
        engines::agreed(fits).is_some()
    }

    /// Replaces the chain with one balancer, as a reload does. Gives the sessions that it ended.
    pub fn reload(&mut self, services: Vec<Service>) -> usize {
        self.plan.chain = vec![Stage::Balancer(services)];
        for side in &mut self.sides {
            (side.functions, side.balancers) =
                compile(&side.dataplane, &self.plan, &side.sessions, &side.balancers);
            side.offline = load(
                &side.dataplane,
                side.engine,
                &self.plan,
                &side.functions,
                &side.egress,
            );
        }
        self.agreed(|side| side.balancers[0].move_flows(seconds(self.now_ns)))
    }
}
