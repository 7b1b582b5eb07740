//! The container image and the Debian package, each on a throwaway machine with a real systemd.

#[allow(dead_code, unused_imports, reason = "tests/live uses the rest")]
#[path = "../live/fixture/mod.rs"]
mod fixture;

mod deb;
mod image;
mod machine;
mod notify;
