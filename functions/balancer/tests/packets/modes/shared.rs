//! Replies of connections that began at another node.

use std::net::SocketAddr;

use twinpath_balancer::service::{Service, Shared};
use twinpath_datapath::Flow;

use super::{VERSIONS, plan, source};
use crate::frames::{data, flow};
use crate::network::*;

pub fn shared(mut services: Vec<Service>) -> Vec<Service> {
    let host: Vec<_> = VERSIONS.into_iter().map(source).collect();
    for service in &mut services {
        service.shared = Some(Shared { host: host.clone() });
    }
    services
}

fn reply(to: Flow) -> Flow {
    flow(to.protocol, to.dst, to.src)
}

#[test]
fn a_reply_without_a_session_gets_its_services_address() {
    twinpath_lab::require_root!();
    let mut twin = plan(shared(services(&[1, 2]))).start();
    for (v, protocol) in kinds() {
        let request = v.request(protocol, 40_000);
        for host in [1, 2] {
            let sent = reply(v.to_backend(request, host));
            twin.translates(&data(sent), &data(reply(request)));
        }
    }
    assert_eq!(twin.count("replies_without_session"), 8);
    assert_eq!(twin.session_count(), 0);
}

#[test]
fn what_is_of_no_shared_service_stays_as_it_is() {
    twinpath_lab::require_root!();
    let mut all = shared(services(&[1, 2]));
    for mut other in services(&[2, 3]) {
        other.address.set_port(81);
        all.push(other);
    }
    let mut twin = plan(all).start();
    for (v, protocol) in kinds() {
        let (client, backend) = (v.request(protocol, 40_000).src, v.backend(1));
        let at = SocketAddr::new;
        for (from, to) in [
            // A probe's answer, another port, and a request that names the backend.
            (backend, at(source(v), 40_000)),
            (at(backend.ip(), 22), client),
            (client, backend),
            // A backend of two services, and one of the service that is not shared.
            (v.backend(2), client),
            (v.backend(3), client),
            // Port 0 must not make a service of the further entries.
            (client, at(backend.ip(), 0)),
            (client, at(source(v), 0)),
            (at(source(v), 0), client),
            (at(v.request(protocol, 0).dst.ip(), 0), client),
        ] {
            twin.passes(&data(flow(protocol, from, to)));
        }
    }
}
