//! What the instances that run in this network namespace lack.

use std::fs;

use twinpath_core::control::Client;

use super::Level::Warning;
use super::{Finding, named};

pub(super) fn examine() -> Vec<Finding> {
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    let here = namespace("thread-self");
    let mut checks = Vec::new();
    for status in Client::all().iter().flat_map(Client::counters) {
        if namespace(&status.pid.to_string()).is_some_and(|its| Some(its) != here) {
            continue;
        }
        let of_it = |text| format!("in the instance `{}`, {text}", status.name);
        for text in status.interfaces.iter().flat_map(|it| &it.no_chain) {
            let cure = "mend the interface, or the configuration and then `twinpath reload`";
            checks.push(("interfaces", Warning.with(of_it(text), cure)));
        }
        for text in &status.no_address {
            let cure = "give the interface that it names an address";
            checks.push(("interfaces", Warning.with(of_it(text), cure)));
        }
        if let Some(text) = &status.unguarded {
            let cure = "run `modprobe nf_tables`";
            checks.push(("guard", Warning.with(of_it(text), cure)));
        }
    }
    named(checks)
}
