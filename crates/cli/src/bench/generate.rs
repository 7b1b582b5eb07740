//! The flags of `bench generate`.

use std::net::{Ipv4Addr, SocketAddrV4};

#[derive(clap::Args)]
pub struct Generate {
    /// Send on this port, and count there and on a second [default: a veth that sends all back]
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "to")]
    pub port: Vec<String>,
    /// The Ethernet address to send to
    #[arg(long, value_name = "MAC", value_parser = mac, requires = "port")]
    pub to: Option<[u8; 6]>,
    /// Use even a port that carries the default route
    #[arg(long, requires = "port")]
    pub force: bool,
    /// Packets a second, as 2500, 300k or 1.5M [default: flat out]
    #[arg(long, value_parser = rate)]
    pub rate: Option<f64>,
    /// For how long, 0.02 to 3600
    #[arg(long, value_name = "N", default_value_t = 5.0)]
    #[arg(value_parser = |text: &str| super::within(text, 0.02, 3600.0))]
    pub seconds: f64,
    /// The flows of each kind of traffic
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    pub flows: u32,
    /// Frame lengths with FCS and tunnel, up to 1518; several come equally often
    #[arg(long, value_name = "BYTES", value_delimiter = ',')]
    pub size: Vec<usize>,
    /// The first flow's source; further flows take 65536 addresses, and then the next port
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "198.18.0.0:1024")]
    pub source: SocketAddrV4,
    /// The destination of what should come back
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "198.19.0.1:9")]
    pub destination: SocketAddrV4,
    /// Send this share from --drop-source, for the device to drop
    #[arg(long, value_name = "PERCENT", default_value_t = 0)]
    pub drop: u8,
    /// The first source of that share
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "100.64.0.0:1024")]
    pub drop_source: SocketAddrV4,
    /// Send this share to --local-destination, for the device's own host
    #[arg(long, value_name = "PERCENT", default_value_t = 0)]
    pub local: u8,
    /// The destination of that share
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "192.0.2.1:9")]
    pub local_destination: SocketAddrV4,
    /// Put all but the local share into GTP-U tunnels to this UPF
    #[arg(long, value_name = "ADDRESS")]
    pub gtpu: Option<Ipv4Addr>,
    /// The tunnels' source
    #[arg(long, value_name = "ADDRESS", default_value = "192.0.2.2")]
    pub gtpu_source: Ipv4Addr,
    /// The first flow's TEID; each flow has the next
    #[arg(long, default_value_t = 1, value_parser = crate::identifier::<u32>)]
    pub teid: u32,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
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
