//! The blocks of a capture.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionOption::{
    IfName, IfTsResol,
};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::blocks::section_header::{SectionHeaderBlock, SectionHeaderOption};
use pcap_file::{DataLink, Endianness};
use twinpath_datapath::Engine;
use twinpath_datapath::tap::{Fate, SNAP_LENGTH, Tapped};

/// Where [`Writer::end`] puts the value of its option.
pub(super) const LOST_AT: usize = 24;

/// Gathers blocks until [`Self::send`].
pub(super) struct Writer(PcapNgWriter<Vec<u8>>);

impl Writer {
    pub fn new(interfaces: &[String]) -> Result<Self> {
        let program = concat!("twinpath ", env!("CARGO_PKG_VERSION"));
        let section = SectionHeaderBlock {
            endianness: Endianness::Little,
            options: vec![SectionHeaderOption::UserApplication(program.into())],
            ..SectionHeaderBlock::default()
        };
        let mut writer = PcapNgWriter::with_section_header(Vec::new(), section)?;
        for name in interfaces {
            writer.write_pcapng_block(InterfaceDescriptionBlock {
                linktype: DataLink::ETHERNET,
                snaplen: SNAP_LENGTH,
                options: vec![IfName(name.into()), IfTsResol(InterfaceTsResolution::NANO)],
            })?;
        }
        Ok(Self(writer))
    }

    pub fn packet(&mut self, packet: &Tapped, time_ns: u64) -> Result<()> {
        let verdict = match packet.fate {
            Fate::Dropped => "dropped",
            Fate::Passed => "passed",
            Fate::Forwarded => "forwarded",
            Fate::Delivered => "via_linux",
        };
        let engine = match packet.engine {
            Engine::Kernel => "kernel",
            Engine::User => "user",
        };
        let comment = CommonOption::Comment(format!("verdict={verdict} engine={engine}").into());
        self.0.write_pcapng_block(EnhancedPacketBlock {
            interface_id: packet.port.into(),
            timestamp: Duration::from_nanos(time_ns),
            original_len: packet.length,
            data: packet.bytes[..].into(),
            options: vec![EnhancedPacketOption::Common(comment)],
        })?;
        Ok(())
    }

    /// The losses of all interfaces are given as the first one's.
    pub fn end(&mut self, time_ns: u64, lost: u64) -> Result<()> {
        self.0.write_pcapng_block(InterfaceStatisticsBlock {
            interface_id: 0,
            timestamp: Duration::from_nanos(time_ns),
            options: vec![InterfaceStatisticsOption::IsbOsDrop(lost)],
        })?;
        Ok(())
    }

    pub fn send(&mut self, client: &mut impl Write) -> Result<()> {
        Ok(client.write_all(&std::mem::take(self.0.get_mut()))?)
    }
}
