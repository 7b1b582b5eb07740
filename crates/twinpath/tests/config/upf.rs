//! The UPF's section.

use super::*;

const UPF: &str = "[[interface]]\nname = 'in0'\nchain = ['upf']\n[upf]\n";
const POOLS: &str = "n3 = '192.0.2.1'\nue_pools = ['198.18.0.0/24', '2001:db8:100::/56']\n";

#[test]
fn upf_errors_have_a_place_and_a_cure() {
    assert_error(&format!("{IN0}chain = [|'upf']"), "at least `n3");
    assert_error(&UPF.replace("[upf]", "|[upf]"), "`n3` is missing");
    for (marked, cure) in [
        ("n3 = |[]", "base stations"),
        ("n3 = |'0.0.0.0'", "unicast"),
        ("n3 = |'192.0.2.1:2152'", "no port"),
        ("n3 = ['::1', |'0::1']", "twice"),
        ("ue_pools = '192.0.2.0/24'\nn3 = |'192.0.2.1'", "outside"),
    ] {
        assert_error(&format!("{UPF}{marked}"), cure);
    }
    let ims = "[[upf.network]]\nname = 'ims'\nue_pools = '198.19.0.0/16'\n";
    let other = "[[upf.network]]\nname = 'x'\nue_pools =";
    let session = "[[upf.session]]\npeer = '192.0.2.2'\n";
    let ten = format!("{session}ue = ['198.18.0.1', '2001:db8:100::1']\nteid = 1\ncount = 10\n");
    let application = "[[upf.application]]\nid = 'a'\nfilters =";
    let ports = (1..18).map(|n| n.to_string()).collect::<Vec<_>>().join(",");
    for (marked, cure) in [
        ("|pfcp_peer = []".into(), "did you mean `pfcp_peers`"),
        ("pfcp_peers = |[]".into(), "to allow any"),
        ("max_sessions = |4_000_001".into(), "1 to 4000000"),
        ("n9 = |'203.0.113.9'".into(), "is not in `n3`"),
        ("n3_advertise = ['::1', |'::2']".into(), "each version"),
        (
            format!("{other} |'198.18.0.0/15'"),
            "overlaps 198.18.0.0/24",
        ),
        (format!("{other} |'10.45.0.1/16'"), "write `10.45.0.0/16`"),
        (format!("{other} |'2001:db8::/96'"), "64 or less"),
        (
            format!("{ims}[[upf.network]]\nue_pools = []\nname = |'IMS'"),
            "twice",
        ),
        (format!("{ims}interface = |'in1'"), "`in0`"),
        (
            format!("{ims}interface = 'in0'\n{other} []\ninterface = |'in0'"),
            "`ims`",
        ),
        (format!("{ims}gateway = |'2001:db8::2'"), "one of each"),
        (
            format!("{application} |'permit out 6 from nowhere'"),
            "nowhere",
        ),
        (
            format!("{application} |'permit out 6 from any {ports} to any {ports}'"),
            "256",
        ),
        (format!("|{session}ue = '198.18.0.1'"), "`teid = 1`"),
        (
            format!("{session}teid = 1\nue = |'198.18.1.0'"),
            "in no pool",
        ),
        (
            format!("{session}teid = 1\ncount = 7\nue = |'198.18.0.250'"),
            "room for 6",
        ),
        (
            format!("{session}teid = |0xffffffff\ncount = 2\nue = '198.18.0.1'"),
            "4294967294",
        ),
        (
            format!("{ims}{session}teid = 1\nue = |['198.19.0.1', '2001:db8:100::1']"),
            "one network",
        ),
        (
            format!("{ten}{session}ue = '198.18.0.11'\nteid = |10"),
            "line 10 has TEID 10",
        ),
        (
            format!("{ten}{session}teid = 11\nue = |'198.18.0.10'"),
            "198.18.0.10 too",
        ),
        (
            format!("{ten}{session}teid = 11\nue = |'2001:db8:100:9::7'"),
            "100:9::/64 too",
        ),
        (
            format!("max_sessions = 9\n{}", ten.replace("= 10", "= |10")),
            "raise",
        ),
        (
            format!("local = '198.18.0.10'\n{}", ten.replace("= [", "= |[")),
            "`local`",
        ),
        (
            ten.replace("'192.0.2.2'", "|'2001:db8::2'"),
            "`n3` takes a list",
        ),
    ] {
        assert_error(&format!("{UPF}{POOLS}{marked}"), cure);
    }
}

#[test]
fn a_range_of_sessions_counts_up() {
    let session = "[[upf.session]]\nue = ['198.18.0.1', '2001:db8:100::1']\n\
                   teid = 5\npeer = '192.0.2.2'\npeer_teid = 100\ncount = 255";
    let config = valid(&format!("{UPF}{POOLS}{session}"));
    let upf = twinpath_upf::config::of(&config).unwrap();
    let last = upf.sessions[0].iter().last().unwrap();
    assert_eq!((last.local_teid, last.remote.teid), (259, 354));
    assert_eq!(last.subscriber.ipv4, "198.18.0.255".parse().ok());
    assert_eq!(last.subscriber.ipv6, "2001:db8:100:fe::1".parse().ok());
}

#[test]
fn a_reload_may_add_to_the_upfs_networks() {
    let text = format!("{UPF}{POOLS}");
    let network = |name| format!("{text}[[upf.network]]\nname = '{name}'\nue_pools = []");
    let restart = |old: &str, new: &str| valid(old).needs_restart(&valid(new)).join(", ");
    assert_eq!(restart(&text, &network("a").replace("/24", "/16")), "");
    assert_eq!(restart(&text, &format!("{text}n4 = '::1'")), "upf.n4");
    assert_has(&restart(&text, &text.replace("/24", "/25")), &["ue_pools"]);
    assert_has(&restart(&network("a"), &network("b")), &["upf.network"]);
    assert_has(&restart(&network("a"), &text), &["upf.network"]);
    assert_eq!(restart(IN0, &text), "upf (added)");
}
