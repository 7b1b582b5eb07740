//! One plugin that uses the whole interface. Its source must keep compiling as it is.

use std::sync::LazyLock;

use etherparse::PacketBuilder;
use serde_json::json;
use twinpath_lab::{Offload, require_program, require_root};

use crate::fixture::*;
use crate::folder::{BACKEND, Record, udp};
use crate::{built, folder_with, live_config, start, table};

pub static PROBE: LazyLock<Vec<u8>> = LazyLock::new(|| built(include_str!("probe.c")));

pub const SETTINGS: &str = "inside = '192.0.2.0/25'\ntarget = '198.51.100.2'\nlease = 10\n\
    mac = '02:00:00:00:00:09'\nlabel = 'ab'\n";

const JOIN: u16 = 1;
const CHARGE: u16 = 2;
const LEAVE: u16 = 3;
const SEND_ON: u16 = 4;
const SEND_BACK: u16 = 5;
const MISBEHAVE: u16 = 6;
const WRAP: u16 = 7;

fn order(seconds: u64, host: u8, port: u16) -> Record {
    udp(
        seconds,
        ([192, 0, 2, host], 1000),
        ([203, 0, 113, 10], port),
        4,
    )
}

fn changed(record: &Record, change: impl FnOnce(&mut Vec<u8>)) -> Record {
    let mut data = record.data.clone();
    change(&mut data);
    Record {
        original_len: data.len() as u32,
        data,
        time_ns: record.time_ns,
    }
}

#[test]
fn both_engines_obey_it() -> Result<()> {
    require_program!("clang");
    let folder = folder_with(&PROBE, &format!("{SETTINGS}port = {}", BACKEND.1));
    let passes = |record: Record| (record.clone(), Some(record));
    let dropped = |record: Record| (record, None);
    let becomes = |record: Record, change: &dyn Fn(&mut Vec<u8>)| {
        (record.clone(), Some(changed(&record, change)))
    };
    let charged =
        |record, count| becomes(record, &|data| data[10..12].copy_from_slice(&[0, count]));
    let mut wrapper = vec![2, 0, 0, 0, 0, 9, 0, 0, 0, 0, 0, 0, b'a', 0];
    wrapper.extend(order(0, 1, WRAP).data);
    let cases = [
        dropped(order(0, 200, JOIN)),
        dropped(order(0, 1, CHARGE)),
        // Both members have the account 0.
        passes(order(0, 1, JOIN)),
        passes(order(0, 2, JOIN)),
        charged(order(0, 1, CHARGE), 1),
        charged(order(0, 2, CHARGE), 2),
        passes(order(0, 2, LEAVE)),
        dropped(order(0, 2, CHARGE)),
        (
            order(0, 1, SEND_ON),
            Some(udp(0, ([192, 0, 2, 1], 1000), BACKEND, 4)),
        ),
        becomes(order(0, 1, SEND_BACK), &|data| data.truncate(20)),
        dropped(order(0, 1, MISBEHAVE)),
        becomes(order(0, 1, WRAP), &|data| data.clone_from(&wrapper)),
        passes(order(0, 1, 8)),
        charged(order(10, 1, CHARGE), 3),
        dropped(order(12, 1, CHARGE)),
    ];
    let (sent, expected): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    folder.capture(&sent);
    let replayed = folder.replay("");
    assert_eq!(
        replayed.packets,
        expected.into_iter().flatten().collect::<Vec<_>>()
    );
    assert_eq!(replayed.verdicts(), [15, 5, 7, 3]);
    assert_eq!(
        replayed.report["drops"],
        json!({"f.stranger": 1, "f.no_member": 3})
    );
    assert_eq!(replayed.report["events"]["f.charged"], 3);
    assert_eq!(replayed.report["events"]["f.left"], 1);

    // IPv6, behind a VLAN tag, and not at the head of the chain.
    let keys = SETTINGS.replace("192.0.2.0/25", "2020::/16");
    let folder = folder_with(&PROBE, &keys);
    let config = std::fs::read_to_string(folder.path("edge.toml"))?;
    folder.write("edge.toml", config.replace("['f']", "['firewall', 'f']"));
    let sent = [(0x20, JOIN), (0x20, CHARGE), (0x21, CHARGE)].map(|(source, port)| {
        let tagged = PacketBuilder::ethernet2([2; 6], [4; 6]).single_vlan(7.try_into().unwrap());
        let packet = tagged.ipv6([source; 16], [0x22; 16], 64).udp(1, port);
        changed(&order(0, 0, 0), |data| {
            data.clear();
            packet.write(data, &[1]).unwrap();
        })
    });
    folder.capture(&sent);
    let report = folder.replay("").report;
    assert_eq!(
        (&report["events"]["f.charged"], &report["drops"]),
        (&json!(1), &json!({"f.stranger": 1}))
    );
    Ok(())
}

#[test]
fn commands_and_packets_share_its_tables() -> Result<()> {
    require_root!();
    require_program!("clang");
    let net = Network::new()?;
    let twinpath = start(&net, &PROBE, &live_config(&["f"], SETTINGS))?;
    let socket = net
        .client
        .run(|| std::net::UdpSocket::bind("0.0.0.0:1000"))?;
    let send = |port, account| socket.send_to(&[account], ("192.0.2.1", port));

    let set = table(&twinpath, "set f.members 192.0.2.2 1000 account=3")?;
    let key = json!({"address": "192.0.2.2", "port": 1000});
    assert_eq!(
        set,
        json!({"key": key, "value": {"account": 3}, "expires_seconds": null})
    );
    table(&twinpath, "set f.accounts 3 credit=1")?;
    for (count, placement) in [(1, "user"), (2, "kernel")] {
        twinpath.place(placement)?;
        send(CHARGE, 0)?;
        twinpath.wait_for_count("f.charged", count)?;
    }
    let value = |words| anyhow::Ok(table(&twinpath, words)?["value"].clone());
    assert_eq!(
        value("get f.accounts key=3")?,
        json!({"packets": 2, "credit": -1})
    );
    assert_eq!(
        value("set f.accounts 3 credit=-7")?,
        json!({"packets": 2, "credit": -7})
    );
    assert_eq!(value("get f.usages 3")?, json!({"bytes": 2 * 43}));
    assert_eq!(value("set f.usages index=2 bytes=5")?, json!({"bytes": 5}));
    let lanes = table(&twinpath, "list f.lanes --limit 100000")?;
    let seen = lanes["rows"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["value"]["value"].as_u64().unwrap());
    assert_eq!(seen.filter(|seen| *seen > 0).collect::<Vec<_>>(), [1, 1]);

    // The sender leaves its checksum unfinished, and the function moves it.
    net.client_link.set_offload(Offload::TxChecksum, true)?;
    let wire = net.client_link.port()?;
    for placement in ["user", "kernel"] {
        twinpath.place(placement)?;
        send(WRAP, 0)?;
        let wrapped =
            wire.recv_matching(PATIENCE, |frame| frame.starts_with(&[2, 0, 0, 0, 0, 9]))?;
        let mut sent = Vec::new();
        let packet = PacketBuilder::ipv4([192, 0, 2, 2], [192, 0, 2, 1], 64).udp(1000, WRAP);
        packet.write(&mut sent, &[0])?;
        assert_eq!(wrapped.unwrap()[48..], sent[20..]);
    }

    table(&twinpath, "delete f.members port=1000 address=192.0.2.2")?;
    send(CHARGE, 0)?;
    twinpath.wait_for_count("f.no_member", 1)?;
    send(JOIN, 9)?;
    eventually("the packet's entry is there", || {
        Ok(value("get f.members 192.0.2.2 1000").is_ok())
    })?;
    let set = table(&twinpath, "set f.members 192.0.2.2 1000 --expires 500")?;
    assert_eq!(
        set,
        json!({"key": key, "value": {"account": 9}, "expires_seconds": 500})
    );

    let left = |flags| {
        let set = table(&twinpath, &format!("set f.members 192.0.2.2 1000 {flags}"))?;
        anyhow::Ok(set["expires_seconds"].as_u64())
    };
    assert_eq!(left("--expires never")?, None);
    assert_eq!(left("--expires 500")?, Some(500));
    assert!(matches!(left("account=9")?, Some(400..=500)));

    // A table keeps its entries when its size changes.
    let resized = |members| {
        let sizes = format!("{SETTINGS}sizes = {{ members = {members}, usages = 3 }}");
        twinpath.reload(&live_config(&["f"], &sizes))
    };
    assert_eq!(
        resized(2)?.trim_end(),
        "warning: f.usages has room for 3 now, and has lost 1 of its entries"
    );
    assert_eq!(value("get f.usages 2")?, json!({"bytes": 5}));
    table(&twinpath, "set f.members 2001:db8::1 80")?;
    let listed = succeed(&mut twinpath.command("table list f.members"))?;
    let lines: Vec<_> = listed.lines().collect();
    assert_eq!(lines[0], "address      port  account  expires");
    assert!(
        lines[1].starts_with("192.0.2.2    1000  9        in "),
        "{listed}"
    );
    assert_eq!(lines[2..], ["2001:db8::1  80    0        never"]);
    assert_eq!(table(&twinpath, "list")?["f.members"]["max_entries"], 2);

    for (words, said) in [
        ("set f.members 192.0.2.9 1", "raise `sizes.members`"),
        ("get f.members 192.0.2.9 1", "no such entry"),
        ("delete f.members 192.0.2.9 1", "no such entry"),
        ("get f.members 192.0.2.2", "the key lacks `port`"),
        ("get f.members 192.0.2 1", "write an address"),
        ("get f.members 192.0.2.2 65536", "from 0 to 65535"),
        (
            "set f.members 192.0.2.2 1 acount=1",
            "write address=... port=... [account=...]",
        ),
        ("get f.usages 3", "from 0 to 2"),
        ("delete f.usages 0", "cannot be deleted"),
        ("list f.member", "`f.members`"),
    ] {
        assert_fails(
            &twinpath.command(&format!("table {words}")).output()?,
            &[said],
        );
    }
    assert_eq!(
        resized(1)?.trim_end(),
        "warning: f.members has room for 1 now, and has lost 1 of its entries"
    );
    assert_eq!(resized(1)?, "");
    Ok(())
}
