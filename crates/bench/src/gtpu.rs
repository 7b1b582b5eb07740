//! GTP-U as a base station speaks it (TS 29.281 5).

pub const PORT: u16 = 2152;
const END_MARKER: u8 = 254;
const G_PDU: u8 = 255;
/// Version 1, GTP, and an extension header.
const FLAGS: u8 = 0x34;
const HAS_EXTENSION: u8 = 0x04;
/// Any of the three flags that add four octets to the header.
const HAS_OPTIONS: u8 = 0x07;
const CONTAINER: u8 = 0x85;
const UPLINK_INFORMATION: u8 = 0x10;

/// A G-PDU with a PDU session container.
pub fn uplink(teid: u32, qfi: u8, packet: &[u8]) -> Vec<u8> {
    let options = [0, 0, 0, CONTAINER, 1, UPLINK_INFORMATION, qfi, 0];
    let [high, low] = ((options.len() + packet.len()) as u16).to_be_bytes();
    [
        &[FLAGS, G_PDU, high, low][..],
        &teid.to_be_bytes(),
        &options,
        packet,
    ]
    .concat()
}

/// What a UPF sends.
pub enum Downlink<'a> {
    Packet(&'a [u8]),
    EndMarker,
    Other,
}

/// Gives the TEID too. `None` if the message is malformed.
pub fn read(message: &[u8]) -> Option<(u32, Downlink<'_>)> {
    let (&[flags, kind, high, low, teid @ ..], mut rest) = message.split_first_chunk::<8>()?;
    if rest.len() != usize::from(u16::from_be_bytes([high, low])) {
        return None;
    }
    if flags & HAS_OPTIONS != 0 {
        let mut part;
        (part, rest) = rest.split_at_checked(4)?;
        // Each part ends with the type of the next, which begins with its length.
        while flags & HAS_EXTENSION != 0 && *part.last()? != 0 {
            (part, rest) = rest.split_at_checked(4 * usize::from(*rest.first()?))?;
        }
    }
    let content = match kind {
        G_PDU => Downlink::Packet(rest),
        END_MARKER => Downlink::EndMarker,
        _ => Downlink::Other,
    };
    Some((u32::from_be_bytes(teid), content))
}
