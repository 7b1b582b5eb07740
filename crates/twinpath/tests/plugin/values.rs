//! Values that are longer than the rest of a record's first cache line.

use std::net::UdpSocket;

use serde_json::json;
use twinpath_lab::{Signal, require_program, require_root};

use crate::fixture::*;
use crate::folder::{SERVICE, udp};
use crate::{built, folder_with, live_config, start, table};

const PUT: u16 = 1;
const ADD: u16 = 2;
const DELETE: u16 = 3;
const GET: u16 = 4;

/// The source port is the key, and the destination port says what to do. A payload is a value.
fn keeper(bytes: usize) -> Vec<u8> {
    built(&format!(
        r#"#include <twinpath/shared.h>
        struct value {{ u32 first; char text[{bytes} - 8]; u32 last; }};
        TP_SHARED_TABLE(values, u16, struct value, 2);
        TP_COUNTERS(TP_COUNTS("seen"));
        tp_inline void ahead(struct tp_ctx *ctx, u32 round) {{
            values_prefetch(ctx, &(u16){{ tp_be16(tp_flow(ctx)->sport_be) }}, round);
        }}
        tp_inline enum tp_verdict act(struct tp_ctx *ctx) {{
            u16 key = tp_be16(tp_flow(ctx)->sport_be), order = tp_be16(tp_flow(ctx)->dport_be);
            struct value value, *held;
            bool done = true;
            if (order == {GET})
                done = values_get(ctx, &key, &value);
            struct value *payload = tp_data(ctx, 42, sizeof(value));
            if (!payload || tp_flow(ctx)->protocol != TP_UDP)
                return TP_NEXT;
            if (order == {GET}) {{
                *payload = value;
            }} else if (order == {PUT}) {{
                done = values_put(ctx, &key, payload, 100);
            }} else if (order == {DELETE}) {{
                done = values_delete(ctx, &key);
            }} else if ((done = (held = values_hold(ctx, &key, 100)))) {{
                tp_add(&held->last, 1);
            }}
            tp_count(ctx, 0);
            return done ? TP_NEXT : TP_DROP;
        }}
        TP_FUNCTION(.ahead = ahead, .rounds = 2, .act = act);"#
    ))
}

#[test]
fn packets_keep_them_whole_and_apart() -> Result<()> {
    require_program!("clang");
    // The shortest and the longest that take two lines, and those that take three.
    for bytes in [20, 80, 84, 128] {
        let folder = folder_with(&keeper(bytes), "");
        let full = |byte| vec![byte; bytes];
        let one = [&vec![0; bytes - 4][..], &[1, 0, 0, 0]].concat();
        // The key, the order, the payload, and what becomes of that.
        let cases = [
            (1, GET, full(9), None),
            (1, PUT, full(1), Some(full(1))),
            (2, PUT, full(2), Some(full(2))),
            (3, PUT, full(3), None),
            (1, GET, full(9), Some(full(1))),
            (1, PUT, full(4), Some(full(4))),
            (2, GET, full(9), Some(full(2))),
            (2, DELETE, full(9), Some(full(9))),
            // It gets the record that has been freed, and nothing of its value.
            (3, ADD, full(9), Some(full(9))),
            (3, GET, full(9), Some(one)),
            (1, GET, full(9), Some(full(4))),
        ];
        folder.capture(&cases.each_ref().map(|(key, order, payload, _)| {
            let mut record = udp(0, ([192, 0, 2, 1], *key), (SERVICE.0, *order), bytes);
            record.data[42..].copy_from_slice(payload);
            record
        }));
        let passed = folder.replay("").packets.into_iter();
        assert_eq!(
            Vec::from_iter(passed.map(|it| it.data[42..].to_vec())),
            Vec::from_iter(cases.into_iter().filter_map(|it| it.3)),
        );
    }
    Ok(())
}

#[test]
fn commands_share_them_through_resizes_and_restarts() -> Result<()> {
    require_root!();
    require_program!("clang");
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let config = |keys| bpffs.pinning(live_config(&["f"], keys), "detach");
    let mut twinpath = start(&net, &keeper(128), &config(""))?;
    let text = "x".repeat(119);
    table(&twinpath, &format!("set f.values 1 first=1 text={text}"))?;
    table(&twinpath, "set f.values 2 last=20")?;
    table(&twinpath, "set f.values 1 last=10")?;
    let socket = net.client.run(|| UdpSocket::bind("0.0.0.0:2"))?;
    for (count, placement) in [(1, "user"), (2, "kernel")] {
        twinpath.place(placement)?;
        socket.send_to(&[0; 128], (HOST[0], ADD))?;
        twinpath.wait_for_count("f.seen", count)?;
    }
    let due = [
        json!({"first": 1, "text": text, "last": 10}),
        json!({"first": 0, "text": "", "last": 22}),
    ];
    let values = |twinpath: &Instance| {
        let listed = table(twinpath, "list f.values")?;
        let rows = listed["rows"].as_array().unwrap().iter();
        anyhow::Ok(Vec::from_iter(rows.map(|row| row["value"].clone())))
    };
    assert_eq!(values(&twinpath)?, due);
    assert_eq!(twinpath.reload(&config("sizes.values = 50"))?, "");
    assert_eq!(values(&twinpath)?, due);
    twinpath.stop(Signal::SIGKILL)?;
    twinpath.restart(&net.host)?;
    assert_eq!(values(&twinpath)?, due);
    assert_eq!(table(&twinpath, "delete f.values 1")?["value"], due[0]);
    assert_eq!(values(&twinpath)?, due[1..]);
    Ok(())
}
