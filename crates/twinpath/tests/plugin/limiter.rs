//! The example `rate-limiter`.

use std::net::UdpSocket;
use std::sync::LazyLock;
use std::thread;

use etherparse::PacketBuilder;
use twinpath_lab::{Veth, require_program, require_root};

use crate::fixture::*;
use crate::folder::{Record, SERVICE, udp};
use crate::{built, folder_with, install, live_config, start, table};

pub const SOURCE: &str = include_str!("../../../../examples/rate-limiter/limiter.c");
pub static LIMITER: LazyLock<Vec<u8>> = LazyLock::new(|| built(SOURCE));

fn from_v4(seconds: u64, host: u8) -> Record {
    udp(seconds, ([192, 0, 2, host], 1000), SERVICE, 10)
}

fn from_v6(source: &str) -> Record {
    let source: std::net::Ipv6Addr = source.parse().unwrap();
    let builder = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv6(source.octets(), [0x20; 16], 64);
    let mut data = Vec::new();
    builder.udp(1, 2).write(&mut data, &[]).unwrap();
    Record {
        original_len: data.len() as u32,
        data,
        ..from_v4(0, 0)
    }
}

#[test]
fn each_source_gets_its_burst_and_its_rate() -> Result<()> {
    require_program!("clang");
    assert!(SOURCE.lines().count() < 60);
    let folder = folder_with(&LIMITER, "rate = 2\nburst = 5");
    let bursts = [
        (from_v4(0, 1), 5),
        (from_v4(0, 2), 5),
        // These bytes begin as 192.0.2.1 does.
        (from_v6("c000:201::1"), 5),
        (from_v6("c000:201::2"), 0),
        (from_v6("c000:201:0:1::1"), 5),
        (from_v4(1, 1), 2),
        (from_v4(100, 1), 5),
    ];
    let times = |count: fn(usize) -> usize| -> Vec<Record> {
        (bursts.iter())
            .flat_map(|(record, passes)| vec![record.clone(); count(*passes)])
            .collect()
    };
    folder.capture(&times(|_| 20));
    let replayed = folder.replay("");
    assert_eq!(replayed.packets, times(|passes| passes));
    assert_eq!(replayed.report["drops"]["f.too_fast"], 140 - 27);
    assert_eq!(replayed.report["tables"]["f.sources"]["entries"], 1);
    Ok(())
}

/// As the slowest kernel's clock has it: all packets of 10 ms come at one time.
#[test]
fn a_coarse_clock_costs_nothing_of_the_rate() -> Result<()> {
    require_program!("clang");
    let folder = folder_with(&LIMITER, "rate = 2000\nburst = 2");
    for (per_tick, passed) in [(10, 500), (20, 1000), (40, 1002)] {
        let packet = |number: u64| {
            let mut record = from_v4(0, 1);
            record.time_ns += number / per_tick * 10_000_000;
            record
        };
        folder.capture(&(0..50 * per_tick).map(packet).collect::<Vec<_>>());
        assert_eq!(folder.replay("").packets.len(), passed);
    }
    Ok(())
}

#[test]
fn a_full_table_drops_new_sources_until_old_ones_expire() -> Result<()> {
    require_program!("clang");
    let folder = folder_with(&LIMITER, "sizes = { sources = 2 }");
    let records = [(0, 1), (0, 2), (0, 3), (1, 1), (60, 3)].map(|(at, host)| from_v4(at, host));
    folder.capture(&records);
    let replayed = folder.replay("");
    assert_eq!(replayed.packets, [&records[..2], &records[3..]].concat());
    assert_eq!(replayed.report["drops"]["f.table_full"], 1);
    Ok(())
}

#[test]
fn the_example_builds_as_its_folder_has_it() -> Result<()> {
    require_program!("clang");
    let folder = folder_with(&LIMITER, "");
    install(&folder.path("limiter.tpf"), &LIMITER);
    folder.write(
        "edge.toml",
        include_str!("../../../../examples/rate-limiter/twinpath.toml"),
    );
    let said = folder.run("check -c edge.toml").succeeded();
    assert!(
        said.contains("limiter: plugin, rate = 10, burst = 5"),
        "{said}"
    );
    Ok(())
}

/// At one packet a second, what gets through is the burst, however many CPUs and moves share it.
#[test]
fn one_burst_lasts_through_moves_and_reloads() -> Result<()> {
    require_root!();
    require_program!("clang");
    const BURST: u64 = 1000;
    const ROUND: u64 = 200;
    let net = Network::cabled(Veth::new().queues(2), Veth::new())?.addressed()?;
    net.warm()?;
    let config = live_config(&["f", "router"], &format!("rate = 1\nburst = {BURST}"));
    let twinpath = start(&net, &LIMITER, &config)?;
    let began = std::time::Instant::now();
    let senders = [(); 4].map(|()| net.client.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap());
    let sink = net.servers.run(|| UdpSocket::bind("0.0.0.0:7"))?;
    let forwarded = || {
        let engines = twinpath.status()?.interfaces[0].engines;
        anyhow::Ok([engines.kernel, engines.user].map(|engine| engine.verdicts.forwarded))
    };
    for round in 1..=10 {
        thread::scope(|scope| {
            for sender in &senders {
                scope.spawn(|| {
                    (0..ROUND / 4).for_each(|_| _ = sender.send_to(b"x", "198.51.100.2:7"))
                });
            }
            twinpath.place(["kernel", "user"][round as usize % 2])
        })?;
        // A placement holds for these.
        (0..ROUND / 4).try_for_each(|_| senders[0].send_to(b"x", "198.51.100.2:7").map(drop))?;
        eventually("every packet has its verdict", || {
            Ok(
                forwarded()?.iter().sum::<u64>() + twinpath.count("f.too_fast")?
                    == round * (ROUND + ROUND / 4),
            )
        })?;
        if round == 3 {
            twinpath.reload(&config)?;
        }
    }
    let [kernel, user] = forwarded()?;
    assert!(kernel > 0 && user > 0, "{kernel} and {user}");
    let most = BURST + began.elapsed().as_secs() + 1;
    assert!(
        (BURST..=most).contains(&(kernel + user)),
        "{kernel} and {user}"
    );
    sink.recv(&mut [0])?;

    // The operator forgives the debt.
    table(&twinpath, "delete f.sources 192.0.2.2")?;
    net.udp(BACKENDS[0][0])?.echo(16)?;

    // A new build takes over, with the table and the counters.
    table(
        &twinpath,
        "set f.sources 192.0.2.2 paid_ns=0x7fffffffffffffff",
    )?;
    let rebuilt = SOURCE.replace(
        "return tp_drop(ctx, TOO_FAST)",
        "return tp_drop(ctx, TABLE_FULL)",
    );
    install(&twinpath.file.beside("f.tpf"), &built(&rebuilt));
    let before = twinpath.count("f.too_fast")?;
    assert_eq!(twinpath.reload(&config)?, "");
    for (count, placement) in [(1, "user"), (2, "kernel")] {
        twinpath.place(placement)?;
        senders[0].send_to(b"x", "198.51.100.2:7")?;
        twinpath.wait_for_count("f.table_full", count)?;
    }
    assert_eq!(twinpath.count("f.too_fast")?, before);

    // One that is damaged changes nothing, and one with other fields cannot keep the table.
    install(&twinpath.file.beside("f.tpf"), &LIMITER[..1000]);
    assert_fails(&twinpath.try_reload(&config)?, &["f.tpf is cut short"]);
    table(&twinpath, "get f.sources 192.0.2.2")?;
    install(
        &twinpath.file.beside("f.tpf"),
        &built(&SOURCE.replace("paid_ns", "due_ns")),
    );
    assert!(
        twinpath
            .reload(&config)?
            .contains("f.sources has other fields now")
    );
    net.udp(BACKENDS[0][0])?.echo(16)?;
    Ok(())
}

#[test]
fn the_benchmark_times_it_beside_its_twin() -> Result<()> {
    require_root!();
    require_program!("clang");
    let folder = folder_with(&LIMITER, "");
    let said =
        folder.run("bench functions --quick --json --entries 100 --only outside --function f.tpf");
    let report: serde_json::Value = serde_json::from_str(&said.succeeded())?;
    let [twins, given] = &report["outside"].as_array().unwrap()[..] else {
        panic!("{report}");
    };
    assert!(twins["built_in_kernel_ns"].is_f64() && twins["built_in_user_ns"].is_f64());
    assert_eq!(twins["dropped_percent"], 0.0);
    assert!(given["kernel_ns"].is_f64() && given["built_in_user_ns"].is_null());
    assert!(given["dropped_percent"].as_f64() > Some(0.0));
    Ok(())
}
