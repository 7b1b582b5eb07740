//! A veth takes what its peer's XDP program sends. Kernels differ here.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use libbpf_rs::libbpf_sys as sys;
use libbpf_rs::{Xdp, XdpFlags};
use twinpath_lab::{Link, Namespace, Offload, Veth, require_root};
use twinpath_linux::bpf::{CALL, EXIT, MOVE, load};

const TIMEOUT: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_millis(50);
const FRAME: [u8; 64] = [0x88; 64];

fn pair() -> Result<(Link, Link)> {
    let (a, b) = (Namespace::without_ipv6()?, Namespace::without_ipv6()?);
    Veth::new().connect(&a, "near", &b, "far")
}

fn attach(link: &Link, instructions: &[(u8, u8, u32)]) -> Result<()> {
    let fd = load(sys::BPF_PROG_TYPE_XDP, c"", instructions)?;
    let attach = || Xdp::new(fd.as_fd()).attach(link.index() as i32, XdpFlags::DRV_MODE);
    Ok(link.namespace().run(attach)?)
}

#[test]
fn redirects_arrive_while_gro_is_on() -> Result<()> {
    require_root!();
    let (near, far) = pair()?;
    let redirect_back = [
        (MOVE, 1, far.index()),
        (MOVE, 2, 0),
        (CALL, 0, sys::BPF_FUNC_redirect),
        (EXIT, 0, 0),
    ];
    attach(&far, &redirect_back)?;
    let port = near.port()?;

    port.send(&FRAME)?;
    assert_eq!(port.recv(TIMEOUT)?, Some(FRAME.into()));

    near.set_offload(Offload::Gro, false)?;
    port.send(&FRAME)?;
    assert_eq!(port.recv(SILENCE)?, None);
    Ok(())
}

#[test]
fn xdp_tx_arrives_where_it_is_accepted() -> Result<()> {
    require_root!();
    let (near, far) = pair()?;
    near.accept_xdp_tx()?;
    attach(&far, &[(MOVE, 0, sys::XDP_TX), (EXIT, 0, 0)])?;
    let port = near.port()?;

    port.send(&FRAME)?;
    assert_eq!(port.recv(TIMEOUT)?, Some(FRAME.into()));
    Ok(())
}
