//! Qdiscs that shape, and tc filters.

use std::io;

use netlink_packet_route::tc::{TcHandle, TcHeader};
use twinpath_datapath::kernel::is_own_filter;

use super::Kind;
use super::facts::{Filter, Side};
use crate::Links;
use crate::netlink::{Attrs, Netlink, encode, text};

const CLSACT_INGRESS: u32 = 0xffff_fff2;
const CLSACT_EGRESS: u32 = 0xffff_fff3;
const TCA_FQ_FLOW_MAX_RATE: u16 = 7;
const TCA_CAKE_BASE_RATE64: u16 = 2;
const TCA_CAKE_AUTORATE: u16 = 9;
const TCA_MQPRIO_MIN_RATE64: u16 = 3;
const TCA_MQPRIO_MAX_RATE64: u16 = 4;
/// The aligned size of `struct tc_mqprio_qopt`, which comes before mqprio's attributes.
const MQPRIO_QOPT_BYTES: usize = 84;

pub(super) fn read(links: &Links) -> io::Result<Vec<Filter>> {
    let mut qdiscs = Vec::new();
    let request = encode(&TcHeader::default());
    Netlink::open()?.dump(libc::RTM_GETQDISC, &request, |payload| {
        qdiscs.extend(parse(payload).map(|(header, kind, attrs)| {
            let shapes = shapes(&kind, attrs.nested(libc::TCA_OPTIONS));
            (header, kind, shapes)
        }));
    })?;
    let mut filters = Vec::new();
    for (header, kind, shapes) in qdiscs {
        let Some(link) = links.get(header.index as u32) else {
            continue;
        };
        let (arriving, leaving) = (Side::Arriving, Side::Leaving);
        let parents = match (kind.as_str(), header.handle.into()) {
            ("ingress", _) => vec![(CLSACT_INGRESS, arriving, "ingress")],
            ("clsact", _) => vec![
                (CLSACT_INGRESS, arriving, "ingress"),
                (CLSACT_EGRESS, leaving, "egress"),
            ],
            _ if shapes => {
                let what = format!("the {} qdisc", kind.escape_debug());
                filters.push(Filter::on(link, leaving, Kind::Qdisc, &what));
                continue;
            }
            // A default qdisc has no handle to put a filter on.
            (_, 0) => continue,
            (_, handle) => vec![(handle, leaving, "qdisc")],
        };
        for (parent, side, place) in parents {
            if let Some(kind) = foreign_filter(header.index, parent.into())? {
                let what = format!("a {} filter on the {place}", kind.escape_debug());
                filters.push(Filter::on(link, side, Kind::TcFilter, &what));
            }
        }
    }
    // The queues of an mq each have their own.
    filters.dedup();
    Ok(filters)
}

fn parse(payload: &[u8]) -> Option<(TcHeader, String, Attrs<'_>)> {
    let header = TcHeader::parse(payload).ok()?;
    let attrs = Attrs::after(&header, payload);
    Some((header, text(attrs.get(libc::TCA_KIND)?), attrs))
}

/// The kind of the first filter under `parent` that is not twinpath's.
fn foreign_filter(index: i32, parent: TcHandle) -> io::Result<Option<String>> {
    let request = encode(&TcHeader {
        index,
        parent,
        ..TcHeader::default()
    });
    Netlink::open()?.find(libc::RTM_GETTFILTER, &request, |payload| {
        let (header, kind, _) = parse(payload)?;
        // Each priority is announced by an entry without a handle.
        let handle = u32::from(header.handle);
        (handle != 0 && (kind != "bpf" || !is_own_filter(handle))).then_some(kind)
    })
}

/// Whether a qdisc can hold a packet back while the link is free. An unknown one may.
fn shapes(kind: &str, options: Attrs) -> bool {
    let differs = |attrs: Attrs, kind, unset: u8| {
        (attrs.get(kind)).is_some_and(|value| value.iter().any(|&byte| byte != unset))
    };
    match kind {
        "noqueue" | "noop" | "mq" | "multiq" | "prio" | "pfifo_fast" | "pfifo" | "bfifo"
        | "pfifo_head_drop" | "codel" | "fq_codel" | "pie" | "fq_pie" | "sfq" => false,
        "fq" => differs(options, TCA_FQ_FLOW_MAX_RATE, 0xff),
        "cake" => {
            differs(options, TCA_CAKE_BASE_RATE64, 0) || differs(options, TCA_CAKE_AUTORATE, 0)
        }
        "mqprio" => {
            let attrs = Attrs(options.0.get(MQPRIO_QOPT_BYTES..).unwrap_or_default());
            let rates = [TCA_MQPRIO_MIN_RATE64, TCA_MQPRIO_MAX_RATE64];
            rates.iter().any(|&rate| attrs.get(rate).is_some())
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::attribute;

    /// From messages, since many test kernels lack these qdiscs.
    #[test]
    fn some_qdiscs_shape_only_with_a_rate() {
        let rate = 1_250_000u64.to_ne_bytes();
        let mqprio = |kind| [vec![1; MQPRIO_QOPT_BYTES], attribute(kind, &rate)].concat();
        for (kind, plain, limited) in [
            ("fq", attribute(7, &[0xff; 4]), attribute(7, &rate[..4])),
            ("cake", attribute(2, &[0; 8]), attribute(2, &rate)),
            ("mqprio", mqprio(1), mqprio(4)),
        ] {
            let both = [plain, limited].map(|options| shapes(kind, Attrs(&options)));
            assert_eq!(both, [false, true], "{kind}");
        }
        assert!(shapes("of_next_year", Attrs(&[])));
    }
}
