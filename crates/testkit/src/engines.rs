//! Runs packets in each engine, with no interface, and compares the results.

use std::fmt::Debug;

use twinpath_datapath::{Dataplane, Engine, Memory, Offline, Packet, Verdict};

/// Both. Without the privilege for BPF, the test says so and gets the user engine alone.
pub fn engines() -> &'static [Engine] {
    match twinpath_lab::skip::have_root() {
        true => &[Engine::Kernel, Engine::User],
        false => &[Engine::User],
    }
}

/// One that all of `engines` can use, and whose hashes are the same in every run.
pub fn dataplane(engines: &[Engine], ports: usize, workers: usize) -> Dataplane {
    let memory = match engines.contains(&Engine::Kernel) {
        true => Memory::Shared,
        false => Memory::Private,
    };
    Dataplane::repeatable(memory, ports, workers).unwrap()
}

/// Runs `packets` as one batch, and gives the verdict and the bytes of each.
pub fn run(chain: &mut Offline, mut packets: Vec<Packet>) -> Vec<(Verdict, Vec<u8>)> {
    let verdicts = chain.run(&mut packets).unwrap();
    let frames = packets.into_iter().map(|packet| packet.bytes);
    verdicts.into_iter().zip(frames).collect()
}

/// The answer that every engine has given.
#[track_caller]
pub fn agreed<T: PartialEq + Debug>(answers: impl IntoIterator<Item = T>) -> T {
    let mut answers = Vec::from_iter(answers);
    let last = answers.pop().unwrap();
    for other in answers {
        assert_eq!(other, last, "the engines differ");
    }
    last
}

/// `count`, or a twentieth of it on a slow machine.
pub fn sized(count: usize) -> usize {
    match std::env::var_os("TWINPATH_TEST_SLOW") {
        Some(_) => count.div_ceil(20),
        None => count,
    }
}
