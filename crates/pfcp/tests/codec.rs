//! Golden bytes, read and built, and what becomes of bad ones.

use std::fmt::Debug;
use std::time::{Duration, UNIX_EPOCH};

use twinpath_pfcp::ie::*;
use twinpath_pfcp::*;

fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    let octet = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(octet).collect()
}

fn builder() -> Builder {
    Builder::new(MessageType::HEARTBEAT_REQUEST, None, 1)
}

fn ies(message: Builder) -> Group<'static> {
    let (message, _) = Message::parse(message.finish().leak()).unwrap();
    message.ies().unwrap()
}

fn read<T: Ie<'static>>(value: &[u8]) -> Result<T, Error> {
    let mut message = builder();
    message.raw(T::TYPE, value);
    ies(message).require()
}

#[track_caller]
fn golden<T: Ie<'static> + Debug + PartialEq + Clone>(kind: u16, bytes: &str, value: T) {
    let bytes = hex(bytes);
    let mut message = builder();
    message.put(value.clone());
    let head = [kind.to_be_bytes(), (bytes.len() as u16).to_be_bytes()].concat();
    assert_eq!(message.finish()[8..], [head, bytes.clone()].concat());
    assert_eq!(read(&bytes), Ok(value));
}

/// Also: a surplus octet is ignored, and a missing one is noticed.
#[track_caller]
fn sized<T: Ie<'static> + Debug + PartialEq + Clone>(kind: u16, bytes: &str, value: T) {
    golden(kind, bytes, value.clone());
    assert_eq!(read(&hex(&format!("{bytes} ff"))), Ok(value));
    let bytes = hex(bytes);
    for length in 0..bytes.len() {
        let error = read::<T>(&bytes[..length]).unwrap_err();
        assert_eq!((error.cause.0, error.ie), (68, Some(IeType(kind))));
    }
}

const V4: &str = "c0000201";
const V6: &str = "20010db8000000000000000000000001";

fn addresses(ipv4: bool, ipv6: bool) -> Addresses {
    Addresses {
        ipv4: ipv4.then(|| "192.0.2.1".parse().unwrap()),
        ipv6: ipv6.then(|| "2001:db8::1".parse().unwrap()),
    }
}

#[test]
fn headers() {
    let node = hex("20 01 000c 010203 00  0060 0004 e0000001");
    let mut built = Builder::new(MessageType::HEARTBEAT_REQUEST, None, 0x01_0203);
    built.put(RecoveryTimeStamp(0xe000_0001));
    assert_eq!(built.finish(), node);

    let session = hex("21 36 000c 1122334455667788 fffffe 00");
    let seid = Some(0x1122_3344_5566_7788);
    let built = Builder::new(MessageType::SESSION_DELETION_REQUEST, seid, 0xff_fffe);
    assert_eq!(built.finish(), session);

    let mut both = [session.clone(), node.clone()].concat();
    let (first, rest) = Message::parse(&both).unwrap();
    assert_eq!((first.seid, first.sequence), (seid, 0xff_fffe));
    assert_eq!((first.bytes, rest), (&session[..], &[][..]));
    both[0] |= 0x04;
    assert_eq!(Message::parse(&both).unwrap().1, node);
}

#[test]
fn bad_headers() {
    let parse = |text| Message::parse(&hex(text)).err();
    for text in [
        "",
        "2001 0004 0000",
        "2001 0005 00000100",
        "2001 0003 00000100",
    ] {
        assert_eq!(parse(text), Some(HeaderError::Truncated), "{text}");
    }
    assert_eq!(parse("2036 0004 00000100"), Some(HeaderError::NoSeid));
    let (kind, sequence) = (MessageType(1), 9);
    let version = HeaderError::Version { kind, sequence };
    assert_eq!(parse("4001 0004 00000900"), Some(version));
}

#[test]
fn addresses_have_their_own_flag_order_in_each_ie() {
    for (ipv4, ipv6, text) in [
        (true, false, V4),
        (false, true, V6),
        (true, true, &format!("{V4}{V6}")),
    ] {
        let addresses = addresses(ipv4, ipv6);
        let v4_low = u8::from(ipv4) + 2 * u8::from(ipv6);
        let v6_low = u8::from(ipv6) + 2 * u8::from(ipv4);
        let (seid, teid) = (5, 7);
        sized(
            57,
            &format!("0{v6_low} 0000000000000005 {text}"),
            FSeid { seid, addresses },
        );
        sized(
            21,
            &format!("0{v4_low} 00000007 {text}"),
            FTeid::Given { teid, addresses },
        );
        sized(
            84,
            &format!("0{v4_low}00 00000007 {text}"),
            OuterHeaderCreation::GtpU { teid, addresses },
        );
        let ue = UeIpAddress {
            addresses,
            destination: true,
            ..Default::default()
        };
        sized(93, &format!("0{} {text}", v6_low + 4), ue);
    }
    sized(
        21,
        "0f 05",
        FTeid::Choose {
            ipv4: true,
            ipv6: true,
            id: Some(5),
        },
    );
    sized(
        60,
        &format!("00 {V4}"),
        NodeId::Address("192.0.2.1".parse().unwrap()),
    );
    sized(
        60,
        &format!("01 {V6}"),
        NodeId::Address("2001:db8::1".parse().unwrap()),
    );
    let delegated = read::<UeIpAddress>(&hex(&format!("09 {V6} 08"))).unwrap();
    assert_eq!(delegated.prefix_length, Some(56));
}

#[test]
fn rules_and_reports() {
    sized(56, "0102", PdrId(0x102));
    sized(114, "00 0102", FailedRule::Pdr(0x102));
    sized(114, "03 00000009", FailedRule::Urr(9));
    sized(114, "04 01", FailedRule::Bar(1));
    sized(
        26,
        "0100000002 0000000003",
        Mbr {
            uplink_kbps: (1 << 32) + 2,
            downlink_kbps: 3,
        },
    );
    sized(
        45,
        "02 09",
        DownlinkDataService {
            ppi: None,
            qfi: Some(9),
        },
    );
    golden(
        95,
        "06 01",
        OuterHeaderRemoval {
            description: 6,
            container: true,
        },
    );
    let bytes = Volume {
        total: Some(1),
        uplink: None,
        downlink: Some(2),
    };
    sized(
        31,
        "05 0000000000000001 0000000000000002",
        VolumeThreshold(bytes),
    );
    let packets = Volume {
        uplink: Some(3),
        ..Volume::default()
    };
    let text = "15 0000000000000001 0000000000000002 0000000000000003";
    sized(66, text, VolumeMeasurement { bytes, packets });
}

#[test]
fn flags_of_any_release() {
    golden(44, "0c00", ApplyAction::BUFF | ApplyAction::NOCP);
    assert_eq!(read(&[2]), Ok(ApplyAction::FORW));
    assert_eq!(read(&[0, 0x80]), Ok(ReportingTriggers::QUVTI));
    assert_eq!(read(&[2, 0, 0, 0xff]), Ok(ReportingTriggers::VOLTH));
    golden(63, "000800", UsageReportTrigger::TERMR);
    golden(
        63,
        "800008",
        UsageReportTrigger::IMMER | UsageReportTrigger::QUVTI,
    );
    golden(
        43,
        "10000004",
        UpFunctionFeatures::FTUP | UpFunctionFeatures::VTIME,
    );
}

#[test]
fn filters() {
    let text = "permit out ip from any to assigned";
    let flow: flow::FlowDescription = text.parse().unwrap();
    let text: String = text.bytes().map(|octet| format!("{octet:02x}")).collect();
    let filter = SdfFilter {
        flow: Some(flow.clone()),
        tos: Some([0xb8, 0xfc]),
        spi: Some(1),
        flow_label: Some(0xa_bcde),
        id: Some(2),
    };
    sized(
        23,
        &format!("1f00 0022 {text} b8fc 00000001 0abcde 00000002"),
        filter,
    );
    let pfd = PfdContents {
        flows: vec![flow; 2],
        inspects_payload: false,
    };
    sized(61, &format!("2100 0022 {text} 0024 0022 {text}"), pfd);
    assert!(
        read::<PfdContents>(&hex("0400 0001 61"))
            .unwrap()
            .inspects_payload
    );
    let error = read::<SdfFilter>(b"\x01\0\0\x04deny").unwrap_err();
    assert_eq!(
        error.to_string(),
        "IE incorrect: IE SDF Filter: expected `permit`"
    );
}

#[test]
fn names_as_labels_or_text() {
    for name in [&b"\x03IMS\x04test"[..], b"\x03ims\x04test\0", b"ims.test"] {
        assert!(NetworkInstance(name).is("ims.test"));
        assert!(!NetworkInstance(name).is("ims"));
    }
    let name = NodeId::Name(b"\x03smf\x02\x1b["[..].into());
    assert_eq!(name.to_string(), "smf.\\x1b[");
    golden(60, "02 03736d66 021b5b", name);
}

#[test]
fn unknown_ies_are_skipped_and_overruns_named() {
    let mut message = builder();
    message
        .raw(IeType(0x8001), &[0, 1, 2])
        .raw(IeType(999), &[])
        .put(FarId(4));
    let group = ies(message);
    assert_eq!(group.require(), Ok(FarId(4)));
    assert_eq!(group.require::<QerId>(), Err(Error::missing(IeType(109))));

    let mut message = builder();
    message
        .raw(IeType::CREATE_FAR, &hex("006c 0005 00000001"))
        .put(QerId(1));
    let error = ies(message).group(IeType::CREATE_FAR).unwrap_err();
    assert_eq!((error.cause.0, error.ie), (68, Some(IeType::FAR_ID)));
}

#[test]
fn nesting_is_bounded() {
    fn nest(message: &mut Builder, depth: u8) {
        if depth > 0 {
            message.group(IeType::PDI, |inner| nest(inner, depth - 1));
        }
    }
    let mut message = builder();
    nest(&mut message, 100);
    let mut group = ies(message);
    for _ in 0..MAX_NESTING {
        group = group.group(IeType::PDI).unwrap().unwrap();
    }
    assert_eq!(group.group(IeType::PDI).unwrap_err().cause.0, 69);
}

#[test]
fn time_stamps_wrap_in_2036() {
    let at = |seconds| RecoveryTimeStamp(time_stamp(UNIX_EPOCH + Duration::from_secs(seconds)));
    let (before, after) = (at(2_085_978_495), at(2_085_978_496));
    assert_eq!((before.0, after.0), (u32::MAX, 0));
    assert!(after.is_after(before) && !before.is_after(after) && !after.is_after(after));
}
