//! The pcapng format: sections of blocks, each section with its own byte order and interfaces.

use std::io::Read;

use pcap_parser::{
    BOM_MAGIC, Block, EPB_MAGIC, IDB_MAGIC, InterfaceDescriptionBlock, SHB_MAGIC, SPB_MAGIC,
    parse_block_be, parse_block_le,
};

use super::link::Link;
use super::source::{Record, Source, TOO_LONG};
use super::{Error, MAX_PACKET_BYTES, NS_PER_SECOND};

/// The forerunner of the enhanced packet block.
const OBSOLETE_PACKET_MAGIC: u32 = 2;

/// The type, and the length before and after the body.
const MIN_BLOCK_LEN: usize = 12;
/// Of a block that is decoded: a packet, with room for options. Others are skipped at any size.
const MAX_BLOCK_LEN: usize = 4 * MAX_PACKET_BYTES;
const MAX_INTERFACES: usize = 1 << 16;

const MALFORMED: &str = "a block is malformed";

#[derive(Default)]
pub(super) struct Section {
    big_endian: bool,
    interfaces: Vec<Interface>,
}

impl Section {
    /// Reads the rest of the first section's header.
    pub fn new(source: &mut Source<impl Read>) -> Result<Self, Error> {
        let mut section = Self::default();
        section.block(source)?;
        Ok(section)
    }

    pub fn next<'a>(
        &mut self,
        source: &'a mut Source<impl Read>,
    ) -> Result<Option<Record<'a>>, Error> {
        while source.next_record()? {
            if self.block(source)? {
                return self.packet(source).map(Some);
            }
        }
        Ok(None)
    }

    /// Takes in one block, and returns whether it is a packet.
    fn block(&mut self, source: &mut Source<impl Read>) -> Result<bool, Error> {
        source.fill_to(MIN_BLOCK_LEN)?;
        let kind = source.u32_at(0, self.big_endian);
        if kind == SHB_MAGIC {
            self.interfaces.clear();
            self.big_endian = source.u32_at(8, true) == BOM_MAGIC;
            if source.u32_at(8, self.big_endian) != BOM_MAGIC {
                return Err(source.damaged("a section has no byte order mark"));
            }
        }
        let len = source.u32_at(4, self.big_endian) as usize;
        if len < MIN_BLOCK_LEN || len % 4 != 0 {
            return Err(source.damaged("a block has an impossible length"));
        }
        let is_packet = matches!(kind, EPB_MAGIC | SPB_MAGIC | OBSOLETE_PACKET_MAGIC);
        if !is_packet && kind != IDB_MAGIC {
            source.skip_to(len)?;
            return Ok(false);
        }
        if len > MAX_BLOCK_LEN {
            return Err(source.damaged(TOO_LONG));
        }
        source.fill_to(len)?;
        match kind {
            IDB_MAGIC => self.add_interface(source)?,
            OBSOLETE_PACKET_MAGIC => self.modernise(source),
            _ => {}
        }
        Ok(is_packet)
    }

    /// Turns an obsolete packet block into an enhanced one. They differ in one word, of which the
    /// old block gave half to the interface and half to a count of drops.
    fn modernise(&self, source: &mut Source<impl Read>) {
        let word = source.u32_at(8, self.big_endian);
        let (kind, interface) = match self.big_endian {
            true => (EPB_MAGIC.to_be_bytes(), (word >> 16).to_be_bytes()),
            false => (EPB_MAGIC.to_le_bytes(), (word & 0xffff).to_le_bytes()),
        };
        source.record[..4].copy_from_slice(&kind);
        source.record[8..12].copy_from_slice(&interface);
    }

    fn parse<'a>(&self, source: &'a Source<impl Read>) -> Option<Block<'a>> {
        let parsed = match self.big_endian {
            true => parse_block_be(&source.record),
            false => parse_block_le(&source.record),
        };
        parsed.ok().map(|(_, block)| block)
    }

    fn add_interface(&mut self, source: &Source<impl Read>) -> Result<(), Error> {
        let Some(Block::InterfaceDescription(block)) = self.parse(source) else {
            return Err(source.damaged(MALFORMED));
        };
        if self.interfaces.len() == MAX_INTERFACES {
            return Err(source.damaged("a section has more than 65536 interfaces"));
        }
        self.interfaces
            .push(Interface::new(&block, self.big_endian));
        Ok(())
    }

    fn packet<'a>(&self, source: &'a Source<impl Read>) -> Result<Record<'a>, Error> {
        let interface = |id: u32| {
            let interface = self.interfaces.get(id as usize);
            interface.ok_or_else(|| source.damaged("a packet is from an undeclared interface"))
        };
        let (interface, ticks, padded, captured_len, original_len) = match self.parse(source) {
            Some(Block::EnhancedPacket(block)) => {
                let ticks = (u64::from(block.ts_high) << 32) | u64::from(block.ts_low);
                let interface = interface(block.if_id)?;
                (
                    interface,
                    Some(ticks),
                    block.data,
                    block.caplen,
                    block.origlen,
                )
            }
            Some(Block::SimplePacket(block)) => {
                let interface = interface(0)?;
                let captured_len = block.origlen.min(interface.snap_len);
                (interface, None, block.data, captured_len, block.origlen)
            }
            _ => return Err(source.damaged(MALFORMED)),
        };
        let data = &padded[..padded.len().min(captured_len as usize)];
        if data.len() > MAX_PACKET_BYTES {
            return Err(source.damaged(TOO_LONG));
        }
        Ok(Record {
            // Only now: an interface without packets may be of any type.
            link: Link::from_number(interface.link_type)?,
            time_ns: ticks.map(|ticks| interface.time_ns(ticks)),
            data,
            original_len,
        })
    }
}

struct Interface {
    link_type: u16,
    snap_len: u32,
    ticks_per_second: i128,
    offset_seconds: i64,
}

impl Interface {
    // The library reads `if_tsoffset` as little-endian in every section, and refuses an
    // `if_tsresol` that is a power of two. Both are decoded here.
    fn new(block: &InterfaceDescriptionBlock, big_endian: bool) -> Self {
        let base: i128 = if block.if_tsresol & 0x80 == 0 { 10 } else { 2 };
        Self {
            link_type: block.linktype.0 as u16,
            snap_len: match block.snaplen {
                0 => u32::MAX,
                limit => limit,
            },
            ticks_per_second: base.saturating_pow(u32::from(block.if_tsresol & 0x7f)),
            offset_seconds: match big_endian {
                true => block.if_tsoffset.swap_bytes(),
                false => block.if_tsoffset,
            },
        }
    }

    fn time_ns(&self, ticks: u64) -> u64 {
        let second = i128::from(NS_PER_SECOND);
        let since_offset = i128::from(ticks) * second / self.ticks_per_second;
        let time_ns = i128::from(self.offset_seconds) * second + since_offset;
        time_ns.clamp(0, u64::MAX.into()) as u64
    }
}
