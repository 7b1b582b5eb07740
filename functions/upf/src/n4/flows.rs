//! From SDF filters and application ids to plain [`Filter`]s.
//!
//! All here is written as for the downlink, as PFCP has it, until [`oriented`] turns it.

use std::collections::HashMap;

use twinpath_pfcp::flow::{Address, End, FlowDescription};
use twinpath_pfcp::ie::SdfFilter;

use crate::rules::{Endpoint, Filter, Interface, MAX_FILTERS, Ports, Tos};

pub(super) const TOO_MANY: &str =
    "a session holds at most 256 filters, one for each pair of port ranges";

/// Filters by application id.
pub(super) type Applications = HashMap<Box<[u8]>, Vec<Filter>>;

/// What a PDR says about flows.
#[derive(Clone, Debug)]
pub(super) enum Flows {
    Any,
    Listed(Vec<Listed>),
    Application(Box<[u8]>),
}

#[derive(Clone, Debug)]
pub(super) struct Listed {
    pub id: Option<u32>,
    /// It follows the filter that has the same id and conditions of its own. It keeps a copy,
    /// and so outlives that one.
    pub reference: bool,
    pub filters: Vec<Filter>,
}

impl Flows {
    /// The inverse of [`oriented`], for filters that had no names.
    pub fn of(filters: Option<&[Filter]>, source: Interface) -> Self {
        filters.map_or(Self::Any, |filters| {
            Self::Listed(vec![Listed {
                id: None,
                reference: false,
                filters: filters.iter().map(|&one| oriented(one, source)).collect(),
            }])
        })
    }

    /// Whether later requests can refer to it, so that it must be remembered.
    pub fn has_names(&self) -> bool {
        matches!(self, Self::Application(_)) || self.listed().iter().any(|one| one.id.is_some())
    }

    pub fn listed(&self) -> &[Listed] {
        match self {
            Self::Listed(listed) => listed,
            _ => &[],
        }
    }
}

impl Listed {
    /// `None` if it makes more filters than a session can hold.
    pub fn new(sdf: &SdfFilter) -> Option<Self> {
        let reference = sdf.is_reference();
        let any = FlowDescription::default();
        let flow = sdf.flow.as_ref().unwrap_or(&any);
        let mut filters = if reference {
            Vec::new()
        } else {
            expand([flow])?
        };
        for filter in &mut filters {
            filter.tos = sdf.tos.map(|[value, mask]| Tos {
                value: value & mask,
                mask,
            });
            filter.spi = sdf.spi;
            filter.flow_label = sdf.flow_label;
        }
        Some(Self {
            id: sdf.id,
            reference,
            filters,
        })
    }
}

/// One filter for each pair of port ranges, or `None` if that is more than a session can hold.
pub(super) fn expand<'a>(
    flows: impl IntoIterator<Item = &'a FlowDescription>,
) -> Option<Vec<Filter>> {
    let all = flows.into_iter().flat_map(|flow| {
        endpoints(&flow.remote).flat_map(move |source| {
            endpoints(&flow.subscriber).map(move |destination| Filter {
                protocol: flow.protocol,
                source,
                destination,
                ..Filter::default()
            })
        })
    });
    let filters: Vec<_> = all.take(MAX_FILTERS + 1).collect();
    (filters.len() <= MAX_FILTERS).then_some(filters)
}

fn endpoints(end: &End) -> impl Iterator<Item = Endpoint> {
    let prefix = match end.address {
        Address::Prefix(prefix) => Some(prefix),
        Address::Any | Address::Assigned => None,
    };
    (0..end.ports.len().max(1)).map(move |at| Endpoint {
        prefix,
        ports: end.ports.get(at).map(|range| Ports {
            first: *range.start(),
            last: *range.end(),
        }),
    })
}

/// 5.2.1A.2A: the ends change places when the source interface is Access, and only then.
pub(super) fn oriented(mut filter: Filter, source: Interface) -> Filter {
    if source == Interface::Access {
        std::mem::swap(&mut filter.source, &mut filter.destination);
    }
    filter
}
