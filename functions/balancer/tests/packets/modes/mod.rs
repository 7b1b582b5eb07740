//! The balancer's other ways to reach a backend, and its choice as backends come and go.

mod cap;
mod choice;
mod dsr;
mod fast_path;
mod flood;
mod host;
mod shared;
mod snat;
mod visits;

use std::net::IpAddr;

use twinpath_balancer::service::{Affinity, Mode, Service};

use crate::network::*;
use crate::twin::{Plan, Stage};

/// What backends see packets come from.
fn source(v: Version) -> IpAddr {
    v.host(CLIENTS, OWN)
}

fn version(address: IpAddr) -> Version {
    VERSIONS[usize::from(address.is_ipv6())]
}

/// The first service, of each kind, with these hosts of [`BACKENDS`].
pub fn services_in(mode: Mode, hosts: &[u8]) -> Vec<Service> {
    let mut services = services(hosts);
    for service in services.iter_mut().filter(|_| mode != Mode::Dnat) {
        service.mode = mode;
        service.sources = vec![source(version(service.address.ip()))];
        for backend in service.backends.iter_mut().filter(|_| mode == Mode::Dsr) {
            backend.address.set_port(service.address.port());
        }
    }
    services
}

fn plan(services: Vec<Service>) -> Plan {
    Plan::of([Stage::Balancer(services)])
}

#[test]
fn all_modes_together_take_less_than_half_of_the_verifier_s_budget() {
    twinpath_lab::require_root!();
    let mut all = Vec::new();
    for (port, mode) in [(81, Mode::Snat), (82, Mode::Dsr)] {
        for mut service in services_in(mode, &[1]) {
            service.address.set_port(port);
            service.affinity = Affinity::Client;
            all.push(service);
        }
    }
    all.extend(shared::shared(services(&[2])));
    let [plain, all] = [services(&[1]), all].map(|services| {
        let twin = Plan {
            veth: true,
            action_lines: 64,
            ..plan(services).routed()
        }
        .start();
        let programs = twin.sides[0].offline.programs();
        programs[0].verified_instructions().unwrap()
    });
    println!("verified instructions: {plain} without the modes, {all} with them");
    assert!(plain.max(all) < 500_000, "{plain}, {all}");
}
