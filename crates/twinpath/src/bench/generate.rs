//! `bench generate`.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::{Result, ensure};
use twinpath_bench::wire::{Fate, Offer, Ports, Stream, Tunnel, generate};

#[derive(clap::Args)]
pub struct Args {
    /// Send on this port, and count there and on a second [default: a veth that sends all back]
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "to")]
    port: Vec<String>,
    /// The Ethernet address to send to
    #[arg(long, value_name = "MAC", value_parser = mac, requires = "port")]
    to: Option<[u8; 6]>,
    /// Use even a port that carries the default route
    #[arg(long, requires = "port")]
    force: bool,
    /// Packets a second, as 2500, 300k or 1.5M [default: flat out]
    #[arg(long, value_parser = rate)]
    rate: Option<f64>,
    /// For how long, 0.02 to 3600
    #[arg(long, value_name = "N", default_value_t = 5.0)]
    #[arg(value_parser = |text: &str| super::within(text, 0.02, 3600.0))]
    seconds: f64,
    /// The flows of each kind of traffic
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    flows: u32,
    /// Frame lengths with FCS and tunnel, up to 1518; several come equally often
    #[arg(long, value_name = "BYTES", value_delimiter = ',')]
    size: Vec<usize>,
    /// The first flow's source; further flows take 65536 addresses, and then the next port
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "198.18.0.0:1024")]
    source: SocketAddrV4,
    /// The destination of what should come back
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "198.19.0.1:9")]
    destination: SocketAddrV4,
    /// Send this share from --drop-source, for the device to drop
    #[arg(long, value_name = "PERCENT", default_value_t = 0)]
    drop: u8,
    /// The first source of that share
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "100.64.0.0:1024")]
    drop_source: SocketAddrV4,
    /// Send this share to --local-destination, for the device's own host
    #[arg(long, value_name = "PERCENT", default_value_t = 0)]
    local: u8,
    /// The destination of that share
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "192.0.2.1:9")]
    local_destination: SocketAddrV4,
    /// Put all but the local share into GTP-U tunnels to this UPF
    #[arg(long, value_name = "ADDRESS")]
    gtpu: Option<Ipv4Addr>,
    /// The tunnels' source
    #[arg(long, value_name = "ADDRESS", default_value = "192.0.2.2")]
    gtpu_source: Ipv4Addr,
    /// The first flow's TEID; each flow has the next
    #[arg(long, default_value_t = 1, value_parser = crate::args::identifier::<u32>)]
    teid: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    fn streams(&self) -> Result<Vec<Stream>> {
        let (dropped, local) = (u32::from(self.drop), u32::from(self.local));
        ensure!(dropped + local <= 100, "--drop and --local exceed 100%");
        ensure!(self.size.len() <= 64, "give up to 64 sizes");
        let tunnel = self.gtpu.map(|destination| Tunnel {
            source: self.gtpu_source,
            destination,
            teid: self.teid,
            qfi: 1,
        });
        let passing = Stream {
            weight: 100 - dropped - local,
            flows: self.flows,
            source: self.source,
            destination: self.destination,
            tunnel,
            ..Stream::new(Fate::Pass)
        };
        let kinds = [
            Stream {
                fate: Fate::Drop,
                weight: dropped,
                source: self.drop_source,
                ..passing.clone()
            },
            Stream {
                fate: Fate::Local,
                weight: local,
                destination: self.local_destination,
                tunnel: None,
                ..passing.clone()
            },
            passing,
        ];
        let least = [tunnel.map_or(64, |_| 108)];
        let sizes = match self.size.is_empty() {
            true => &least[..],
            false => &self.size,
        };
        let of_size = |&size| kinds.clone().map(|kind| Stream { size, ..kind });
        Ok(sizes.iter().flat_map(of_size).collect())
    }
}

pub fn run(out: &mut impl Write, args: Args) -> Result<()> {
    let streams = args.streams()?;
    let target = match args.to {
        Some(station) => Some((Ports::named(&args.port, args.force)?, station)),
        None => None,
    };
    let offer = Offer {
        rate: args.rate,
        time: Duration::from_secs_f64(args.seconds),
    };
    let report = generate::run(target, &streams, offer)?;
    match args.json {
        true => crate::print_json(out, &report),
        false => Ok(write!(out, "{report}")?),
    }
}

fn rate(text: &str) -> Result<f64, String> {
    let units = [("k", 1e3), ("K", 1e3), ("M", 1e6), ("", 1.0)];
    let rate = units.iter().find_map(|(suffix, unit)| {
        let number: f64 = text.strip_suffix(suffix)?.parse().ok()?;
        Some(number * unit)
    });
    (rate.filter(|rate| (1.0..=1e9).contains(rate)))
        .ok_or_else(|| "write 1 to 1000M packets a second, as 2500, 300k or 1.5M".into())
}

fn mac(text: &str) -> Result<[u8; 6], String> {
    let octets = text.split([':', '-']).map(|it| u8::from_str_radix(it, 16));
    let octets = octets.collect::<Result<Vec<_>, _>>().ok();
    (octets.and_then(|octets| octets.try_into().ok()))
        .ok_or_else(|| "write an Ethernet address, as 02:00:00:00:00:01".into())
}
