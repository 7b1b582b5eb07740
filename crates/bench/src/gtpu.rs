//! GTP-U as a base station speaks it (TS 29.281 5).

pub const PORT: u16 = 2152;
const G_PDU: u8 = 255;
/// Version 1, GTP, and an extension header.
const FLAGS: u8 = 0x34;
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
