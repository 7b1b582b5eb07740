//! `twinpath explain` with a function that keeps state.

use serde_json::Value;
use twinpath_lab::{require_program, require_root};

use crate::fixture::*;
use crate::limiter::LIMITER;
use crate::{live_config, start, table};

#[test]
fn it_reads_the_function_s_table_and_does_not_write_it() -> Result<()> {
    require_root!();
    require_program!("clang");
    let net = Network::new()?;
    let twinpath = start(&net, &LIMITER, &live_config(&["f"], "rate = 1\nburst = 1"))?;
    let step = || -> Result<Value> {
        let mut command = twinpath.command("explain udp 198.18.0.1 192.0.2.1:7 --json");
        Ok(serde_json::from_str::<Value>(&succeed(&mut command)?)?["steps"][0].clone())
    };
    assert_eq!(step()?["verdict"], "next");
    assert!(table(&twinpath, "get f.sources 198.18.0.1").is_err());
    table(
        &twinpath,
        "set f.sources 198.18.0.1 paid_ns=0x7fffffffffffffff",
    )?;
    assert_eq!(step()?["reason"], "too_fast");
    Ok(())
}
