//! Says what a command is waiting for.

use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use twinpath_linux::process::is_stopped;

/// How long a command waits in silence.
const SILENCE: Duration = Duration::from_secs(2);

/// Returns when the answer begins, or soon after telling the user why it does not.
pub(super) fn remark_on_delay(
    name: &str,
    command: &serde_json::Value,
    stream: &mut BufReader<UnixStream>,
) {
    // `top` has the screen.
    if command == "activity"
        || stream.get_ref().set_read_timeout(Some(SILENCE)).is_err()
        || !stream
            .fill_buf()
            .is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
    {
        return;
    }
    let peer = getsockopt(stream.get_ref(), sockopt::PeerCredentials);
    match peer.ok().map(|it| it.pid()).filter(|&pid| is_stopped(pid)) {
        Some(pid) => eprintln!(
            "waiting for the instance `{name}`, whose process is stopped\n\
             help: the kernel engine forwards meanwhile; resume it with `kill -CONT {pid}`"
        ),
        None if command == "status" => {
            eprintln!("waiting for the instance `{name}`, which is busy");
        }
        None => {}
    }
}
