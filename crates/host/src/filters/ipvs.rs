//! IPVS, which translates the replies of its NAT services on netfilter's forward hook.

use std::fs::File;
use std::io::{self, BufRead, BufReader};

use super::Kind;
use super::facts::Filter;

pub(super) fn read() -> io::Result<Vec<Filter>> {
    let masquerades = match File::open("/proc/thread-self/net/ip_vs") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => false,
        list => masquerades(BufReader::new(list?))?,
    };
    let filter = || Filter::everywhere(Kind::Netfilter, "an IPVS service with NAT".into(), None);
    Ok(masquerades.then(filter).into_iter().collect())
}

/// A real server's line is `-> ADDRESS:PORT METHOD ...`.
fn masquerades(list: impl BufRead) -> io::Result<bool> {
    for line in list.lines() {
        if line?.split_whitespace().nth(2) == Some("Masq") {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nat_counts() {
        let list = |method| {
            let head = "  -> RemoteAddress:Port Forward Weight ActiveConn InActConn";
            format!(
                "{head}\nTCP  CB00710A:0050 rr\n  -> C6336402:1F90      {method}    1      0   0\n"
            )
        };
        assert!(masquerades(list("Masq").as_bytes()).unwrap());
        assert!(!masquerades(list("Route").as_bytes()).unwrap());
    }
}
