//! IEs that describe flows and applications.

use super::{Fault, Ie, Reader, flag, put_counted};
use crate::IeType;
use crate::flow::FlowDescription;

fn flow(text: &[u8]) -> Result<FlowDescription, Fault> {
    let text = std::str::from_utf8(text).or(Err(Fault::Incorrect("the flow is not text")))?;
    // Senders written in C may count the terminator.
    let flow = text.trim_end_matches('\0').parse::<FlowDescription>();
    flow.map_err(|error| Fault::Incorrect(error.why))
}

/// A service data flow (8.2.5). All the conditions that are present must hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SdfFilter {
    /// Protocol, addresses and ports.
    pub flow: Option<FlowDescription>,
    /// The type of service or traffic class, then its mask.
    pub tos: Option<[u8; 2]>,
    pub spi: Option<u32>,
    pub flow_label: Option<u32>,
    /// Names a filter that holds both ways.
    pub id: Option<u32>,
}

impl SdfFilter {
    /// Whether it has no conditions of its own, and stands for another filter with its id.
    pub fn is_reference(&self) -> bool {
        self.flow.is_none() && self.tos.is_none() && self.spi.is_none() && self.flow_label.is_none()
    }
}

impl Ie<'_> for SdfFilter {
    const TYPE: IeType = IeType::SDF_FILTER;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        let [flags, _spare] = value.array()?;
        if flags & 0x1f == 0 {
            return Err(Fault::Incorrect("the filter is empty"));
        }
        Ok(Self {
            flow: value.flagged(flags & 1, |value| flow(value.counted()?))?,
            tos: value.flagged(flags & 2, Reader::array)?,
            spi: value.flagged(flags & 4, Reader::u32)?,
            flow_label: value.flagged(flags & 8, |value| Ok(value.uint(3)? as u32 & 0xf_ffff))?,
            id: value.flagged(flags & 0x10, Reader::u32)?,
        })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let flags = flag(&self.flow, 1) | flag(&self.tos, 2) | flag(&self.spi, 4);
        out.extend([flags | flag(&self.flow_label, 8) | flag(&self.id, 0x10), 0]);
        if let Some(flow) = &self.flow {
            put_counted(out, flow.to_string().as_bytes());
        }
        out.extend(self.tos.into_iter().flatten());
        out.extend(self.spi.into_iter().flat_map(u32::to_be_bytes));
        if let Some(label) = self.flow_label {
            out.extend(&label.to_be_bytes()[1..]);
        }
        out.extend(self.id.into_iter().flat_map(u32::to_be_bytes));
    }
}

/// Names a set of flows (8.2.6).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ApplicationId<'a>(pub &'a [u8]);

impl<'a> Ie<'a> for ApplicationId<'a> {
    const TYPE: IeType = IeType::APPLICATION_ID;

    fn decode(value: &mut Reader<'a>) -> Result<Self, Fault> {
        match value.rest() {
            [] => Err(Fault::Short),
            name if name.len() > 255 => Err(Fault::Incorrect("it is longer than 255 octets")),
            name => Ok(Self(name)),
        }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.0);
    }
}

/// How to recognise an application (8.2.39).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PfdContents {
    /// Any of them matches.
    pub flows: Vec<FlowDescription>,
    /// There are also URLs, domain names or custom content. Those are neither kept nor written.
    pub inspects_payload: bool,
}

impl Ie<'_> for PfdContents {
    const TYPE: IeType = IeType::PFD_CONTENTS;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        let [flags, _spare] = value.array()?;
        let first = value.flagged(flags & 1, |value| flow(value.counted()?))?;
        let mut flows = Vec::from_iter(first);
        for bit in [0x02, 0x04, 0x08, 0x10] {
            value.flagged(flags & bit, Reader::counted)?;
        }
        let mut more = Reader(value.flagged(flags & 0x20, Reader::counted)?.unwrap_or(&[]));
        while !more.0.is_empty() {
            flows.push(flow(more.counted()?)?);
        }
        Ok(Self {
            flows,
            inspects_payload: flags & !0x21 != 0,
        })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend([
            flag(&self.flows.first(), 1) | flag(&self.flows.get(1), 0x20),
            0,
        ]);
        let mut more = Vec::new();
        for (at, flow) in self.flows.iter().enumerate() {
            let to = if at == 0 { &mut *out } else { &mut more };
            put_counted(to, flow.to_string().as_bytes());
        }
        if !more.is_empty() {
            put_counted(out, &more);
        }
    }
}
