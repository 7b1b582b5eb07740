//! Sends every frame back to where it came from: `echo INTERFACE`.

use std::process::ExitCode;

use twinpath_xsk::{Port, Result};

fn echo(name: &str) -> Result<()> {
    let mut port = Port::open(name)?;
    println!("{name}: {} mode, {} XDP", port.mode(), port.hook());
    let mut packet = [0; 4096];
    loop {
        let len = port.recv(&mut packet)?;
        packet[..12].rotate_left(6); // swap the MAC addresses
        port.send(&packet[..len])?;
    }
}

fn main() -> ExitCode {
    let Some(name) = std::env::args().nth(1) else {
        eprintln!("usage: echo INTERFACE");
        return ExitCode::from(2);
    };
    if let Err(error) = echo(&name) {
        eprintln!("echo: {error}");
    }
    ExitCode::FAILURE
}
