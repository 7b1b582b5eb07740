//! A function's tables, from one process to the next.

use twinpath_lab::{Signal, require_program, require_root};

use crate::fixture::*;
use crate::limiter::{LIMITER, SOURCE};
use crate::{built, install, live_config, start, table};

#[test]
fn its_tables_outlive_a_kill_unless_their_fields_change() -> Result<()> {
    require_root!();
    require_program!("clang");
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    net.warm()?;
    let config = |keys| bpffs.pinning(live_config(&["f", "router"], keys), "detach");
    let mut twinpath = start(&net, &LIMITER, &config("rate = 1000\nburst = 10"))?;
    table(
        &twinpath,
        "set f.sources 192.0.2.2 paid_ns=0x7fffffffffffffff",
    )?;
    let udp = net.udp(BACKENDS[0][0])?;
    for keys in [
        "rate = 2000\nburst = 10",
        "rate = 2000\nburst = 10\nsizes.sources = 50",
    ] {
        twinpath.stop(Signal::SIGKILL)?;
        twinpath.file.write(&config(keys))?;
        twinpath.restart(&net.host)?;
        udp.send(b"in debt")?;
        twinpath.wait_for_count("f.too_fast", 1)?;
    }
    twinpath.stop(Signal::SIGKILL)?;

    // The verifier refuses this one, which leaves the old one at work.
    let unchecked = "#include <twinpath/shared.h>\n\
        tp_inline enum tp_verdict act(struct tp_ctx *ctx) {\n\
        struct tp_eth *eth = tp_data(ctx, 0, 14); eth->type_be = 1; return TP_NEXT; }\n\
        TP_FUNCTION(.act = act);\n";
    install(&twinpath.file.beside("f.tpf"), &built(unchecked));
    twinpath.file.write(&config(""))?;
    let refusal = twinpath.file.refused_by(net.host.command(PROGRAM))?;
    assert_fails(&refusal, &["verifier refused", "still forward on 2"]);
    net.udp(BACKENDS[1][0])?.echo(16)?;
    assert!(!udp.answers()?);

    twinpath.file.write(&config("rate = 1000\nburst = 10"))?;
    let renamed = built(&SOURCE.replace("paid_ns", "due_ns"));
    install(&twinpath.file.beside("f.tpf"), &renamed);
    twinpath.restart(&net.host)?;
    assert!(twinpath.log().contains("f.sources has other fields now"));
    net.udp(BACKENDS[0][0])?.echo(16).map(drop)
}
