//! Reads the sessions of records of version 1.

use super::codec::{Stored, get};
use crate::n4::draft::Names;
use crate::n4::meter::Meter;
use crate::n4::store::Session;

/// A value as version 1 has it.
pub(super) struct Old<T>(pub T);

macro_rules! readers {
    ($($type:ty: |$input:ident| $read:expr;)+) => {$(
        impl Stored for Old<$type> {
            fn put(&self, _: &mut Vec<u8>) {
                unreachable!("version 1 is only read");
            }

            fn get($input: &mut &[u8]) -> Option<Self> {
                Some(Self($read))
            }
        }
    )+};
}

readers! {
    Meter: |input| Meter::get_v1(input)?;
    Names: |input| {
        let (bar, chosen, flows): (_, Vec<_>, _) = (get(input)?, get(input)?, get(input)?);
        // Open5GS has a CHOOSE ID in every session that it has not restored.
        let restored = chosen.is_empty();
        Names { bar, chosen, flows, restored, forgetful: false }
    };
    Session: |input| {
        let (rules, names): (_, Option<Old<Names>>) = get(input)?;
        let meters: Vec<Old<Meter>> = get(input)?;
        let (peer, smf_seid) = get(input)?;
        let (_notified, (doubtful, _quiet_until)): (bool, (_, u32)) = get(input)?;
        let mut session = Session::new(peer, smf_seid);
        (session.rules, session.doubtful) = (rules, doubtful);
        session.names = names.map(|it| Box::new(it.0));
        session.meters = meters.into_iter().map(|it| it.0).collect();
        session
    };
}
