//! GTP-U messages (TS 29.281), built and read without the data path's code.

/// An extension header's type and content.
pub type Extension = (u8, Vec<u8>);

pub fn uplink_container(qfi: u8) -> Extension {
    (0x85, vec![0x10, qfi])
}

pub fn downlink_container(qfi: u8) -> Extension {
    (0x85, vec![0, qfi])
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gtpu {
    pub kind: u8,
    pub teid: u32,
    pub sequence: Option<u16>,
    pub extensions: Vec<Extension>,
    pub payload: Vec<u8>,
}

impl Gtpu {
    pub fn pdu(teid: u32, extensions: &[Extension], payload: &[u8]) -> Self {
        Self {
            kind: 255,
            teid,
            sequence: None,
            extensions: extensions.to_vec(),
            payload: payload.to_vec(),
        }
    }

    pub fn signal(kind: u8, sequence: u16, payload: &[u8]) -> Self {
        Self {
            kind,
            sequence: Some(sequence),
            ..Self::pdu(0, &[], payload)
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let flags =
            4 * u8::from(!self.extensions.is_empty()) + 2 * u8::from(self.sequence.is_some());
        let mut body = Vec::new();
        if flags != 0 {
            body.extend(self.sequence.unwrap_or(0).to_be_bytes());
            body.push(0);
            for (kind, content) in &self.extensions {
                body.extend([*kind, ((content.len() + 2) / 4) as u8]);
                body.extend(content);
            }
            body.push(0);
        }
        body.extend(&self.payload);
        let length = (body.len() as u16).to_be_bytes();
        [
            &[0x30 | flags, self.kind][..],
            &length,
            &self.teid.to_be_bytes(),
            &body,
        ]
        .concat()
    }

    pub fn parse(bytes: &[u8]) -> Self {
        let (flags, mut at) = (bytes[0], 8);
        assert_eq!(flags & 0xf0, 0x30);
        assert_eq!(
            usize::from(u16::from_be_bytes([bytes[2], bytes[3]])),
            bytes.len() - 8
        );
        let mut extensions = Vec::new();
        if flags & 7 != 0 {
            at = 12;
            while flags & 4 != 0 && bytes[at - 1] != 0 {
                let end = at + 4 * usize::from(bytes[at]);
                extensions.push((bytes[at - 1], bytes[at + 1..end - 1].to_vec()));
                at = end;
            }
        }
        Self {
            kind: bytes[1],
            teid: u32::from_be_bytes(bytes[4..8].try_into().unwrap()),
            sequence: (flags & 2 != 0).then(|| u16::from_be_bytes([bytes[8], bytes[9]])),
            extensions,
            payload: bytes[at..].to_vec(),
        }
    }
}
