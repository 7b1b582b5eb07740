//! Rtnetlink requests as typed messages, which the lab's plain networks allow.

use std::io::ErrorKind;

use anyhow::{Result, anyhow};
use netlink_packet_core::{NLM_F_DUMP, ParseableParametrized};
use netlink_packet_route::RouteNetlinkMessage as Message;
use twinpath_linux::netlink::{Netlink, encode};

use crate::Namespace;

impl Namespace {
    /// Sends `message`, and returns the replies.
    pub(crate) fn request(&self, message: Message, flags: u16) -> Result<Vec<Message>> {
        let (kind, body) = (message.message_type(), encode(&message));
        let netlink = self.run(Netlink::open)?;
        let mut replies = Vec::new();
        if flags == NLM_F_DUMP {
            while let Err(error) = netlink.dump(kind, &body, |it| replies.push(it.to_vec())) {
                anyhow::ensure!(error.kind() == ErrorKind::Interrupted, error);
                replies.clear();
            }
        } else {
            replies.push(netlink.request(kind, flags, &body)?);
        }
        // Each RTM_GET is answered by its RTM_NEW, whose number is two less.
        let parse = |payload: &Vec<u8>| {
            Message::parse_with_param(&payload[..], kind - 2)
                .map_err(|error| anyhow!("unreadable netlink reply: {error}"))
        };
        replies
            .iter()
            .filter(|it| !it.is_empty())
            .map(parse)
            .collect()
    }
}
