//! The BPF programs that benchmarks need: a driver, and the baselines.

pub mod wire;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytemuck::Pod;
use ipnet::Ipv6Net;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, libbpf_sys as bpf};

use crate::jump::Jump;
use crate::kernel::{self, Program};
use crate::layout::{
    baseline_key, baseline_prefix, baseline_rule, baseline_service, baseline_session, bench_cursor,
    bench_fields, bench_original, bench_subscriber,
};
use crate::{Array, Dataplane, Error, Result, Verdict};

/// The packets that are timed together.
pub const LAP: usize = crate::layout::BENCH_LAP as usize;

/// How many packets stand for a lap, when each takes a system call.
pub const SINGLES: usize = 128;

static DRIVER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/driver.bpf.o"));
static BASELINE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/baseline.bpf.o"));

/// Runs an XDP program on one frame again and again, each time with the next flow of a sequence.
pub struct Driver {
    program: Program,
    cursor: Array,
    _subject: Jump,
    frame: Vec<u8>,
}

impl Driver {
    /// `sequence` holds `bench_fields`, and `frame` is what they are written into.
    pub fn new(
        dataplane: &Dataplane,
        subject: &Program,
        frame: &[u8],
        sequence: &Array,
    ) -> Result<Self> {
        assert_eq!(sequence.element_size(), size_of::<bench_fields>());
        let maps = [("sequence", sequence.fd())];
        Self::load(dataplane, "driver", subject, frame, sequence.count(), &maps)
    }

    /// For a subject that moves the frame's head. `subscribers` holds `bench_subscriber`, whose
    /// fields are written at `fields_offset` once the frame is as it was.
    pub fn restoring(
        dataplane: &Dataplane,
        subject: &Program,
        frame: &[u8],
        fields_offset: usize,
        subscribers: &Array,
    ) -> Result<Self> {
        assert_eq!(subscribers.element_size(), size_of::<bench_subscriber>());
        let original = dataplane.array_of(&[bench_original {
            head: bytemuck::pod_read_unaligned(&frame[..crate::layout::BENCH_HEAD_SIZE as usize]),
            length: frame.len() as u32,
            fields_offset: fields_offset as u32,
        }])?;
        let maps = [
            ("original", original.fd()),
            ("subscribers", subscribers.fd()),
        ];
        Self::load(
            dataplane,
            "restoring_driver",
            subject,
            frame,
            subscribers.count(),
            &maps,
        )
    }

    fn load(
        dataplane: &Dataplane,
        entry: &str,
        subject: &Program,
        frame: &[u8],
        count: usize,
        maps: &[(&str, BorrowedFd<'_>)],
    ) -> Result<Self> {
        let cursor = bench_cursor {
            count: count as u32,
            ..bytemuck::Zeroable::zeroed()
        };
        let cursor = dataplane.array_of(&[cursor])?;
        let jump = Jump::new()?;
        jump.point_to(subject)?;
        let maps = [maps, &[("cursor", cursor.fd()), ("subject", jump.as_fd())]].concat();
        let program = Program::load("driver", DRIVER, entry, &[], &maps)?;
        Ok(Self {
            program,
            cursor,
            _subject: jump,
            frame: frame.to_vec(),
        })
    }

    /// Runs the next `packets` of the sequence, and gives the last verdict.
    pub fn run(&self, packets: u32) -> Result<Verdict> {
        self.program.run(&mut self.frame.clone(), packets)
    }

    /// Runs the next `laps` times [`LAP`] packets, and gives the time of each lap.
    ///
    /// The clock is read inside the run: the system call waits for RCU before and after it, and
    /// the kernel's own figure is a mean in whole nanoseconds.
    pub fn time(&self, laps: usize) -> Result<Vec<Duration>> {
        let starts = self.lap_starts(&self.program, laps)?;
        let laps = starts.windows(2);
        Ok(laps
            .map(|lap| Duration::from_nanos(lap[1] - lap[0]))
            .collect())
    }

    /// Likewise, but with one packet a test run, so that no cache miss overlaps the next packet's.
    /// Each lap is reckoned from [`SINGLES`] packets, by the kernel's clock.
    pub fn time_singly(&self, laps: usize) -> Result<Vec<Duration>> {
        let mut output = [0; 4096];
        let mut packet = || self.program.test_run(&self.frame, &mut output, 1);
        let lap = |_| {
            let each = (0..SINGLES).map(|_| packet().map(|it| u64::from(it.duration)));
            Ok(Duration::from_nanos(each.sum::<Result<u64>>()?) * (LAP / SINGLES) as u32)
        };
        (0..laps).map(lap).collect()
    }

    /// `entry` is the driver's program, or one that jumps to it.
    fn lap_starts(&self, entry: &Program, laps: usize) -> Result<Vec<u64>> {
        const { assert!(std::mem::offset_of!(bench_cursor, packets) == 0) };
        self.cursor.words()[0].store(0, Ordering::Relaxed);
        entry.run(&mut self.frame.clone(), (laps * LAP + 1) as u32)?;
        Ok(self.cursor.read::<bench_cursor>(0).lap_start_ns[..=laps].to_vec())
    }
}

/// Two drivers that run at once, each on a CPU of its own.
///
/// Both are entered through one program. Before it runs a program that is not running already, the
/// kernel waits for RCU, and so for the end of the other CPU's run.
pub struct Pair {
    entry: Program,
    drivers: [Driver; 2],
    _jumps: [Jump; 2],
}

impl Pair {
    /// The second driver runs on `second_cpu`, and the first on any other.
    pub fn new(dataplane: &Dataplane, drivers: [Driver; 2], second_cpu: usize) -> Result<Self> {
        let jumps = [Jump::new()?, Jump::new()?];
        for (jump, driver) in jumps.iter().zip(&drivers) {
            jump.point_to(&driver.program)?;
        }
        let second_cpu = dataplane.array_of(&[second_cpu as u64])?;
        let maps = [
            ("subject", jumps[0].as_fd()),
            ("second_subject", jumps[1].as_fd()),
            ("second_cpu", second_cpu.fd()),
        ];
        Ok(Self {
            entry: Program::load("driver", DRIVER, "pair", &[], &maps)?,
            drivers,
            _jumps: jumps,
        })
    }

    /// Runs `laps` laps of one driver, on whose CPU the calling thread must be. Gives the
    /// nanosecond at which each lap began, and at which the last one ended.
    pub fn lap_starts(&self, driver: usize, laps: usize) -> Result<Vec<u64>> {
        self.drivers[driver].lap_starts(&self.entry, laps)
    }
}

/// The program that a device has, which leads to a chain.
pub struct Attached {
    pub program: Program,
    _chain: Jump,
}

impl Attached {
    pub fn new(chain: &kernel::Chain) -> Result<Self> {
        let (program, _chain) = kernel::lasting_program()?;
        _chain.point_to(chain.head())?;
        Ok(Self { program, _chain })
    }
}

/// A program that only returns.
pub fn empty() -> Result<Program> {
    Program::load("empty", DRIVER, "empty", &[], &[])
}

/// A preallocated hash map with room for `capacity` entries, which holds `value` under each key.
fn hash_map<V: Pod>(capacity: usize, keys: &[baseline_key], value: V) -> Result<MapHandle> {
    filled_map((MapType::Hash, 0), capacity, keys, value)
}

fn filled_map<K: Pod, V: Pod>(
    (kind, map_flags): (MapType, u32),
    capacity: usize,
    keys: &[K],
    value: V,
) -> Result<MapHandle> {
    let options = bpf::bpf_map_create_opts {
        sz: size_of::<bpf::bpf_map_create_opts>() as _,
        map_flags,
        ..Default::default()
    };
    let (key_size, value_size) = (size_of::<K>() as u32, size_of::<V>() as u32);
    let fill = || {
        let name = Some("tp_baseline");
        let map = MapHandle::create(kind, name, key_size, value_size, capacity as u32, &options)?;
        if !keys.is_empty() {
            let (count, values) = (keys.len() as u32, vec![value; keys.len()]);
            let (keys, values) = (bytemuck::cast_slice(keys), bytemuck::cast_slice(&values));
            map.update_batch(keys, values, count, MapFlags::ANY, MapFlags::ANY)?;
        }
        Ok(map)
    };
    fill().map_err(|error: libbpf_rs::Error| Error::System {
        what: "fill the baseline's map".into(),
        cause: std::io::Error::other(error),
    })
}

/// The baseline firewall, which gives these flows `verdict`, and others to Linux.
pub fn baseline_firewall(flows: &[baseline_key], verdict: Verdict) -> Result<Program> {
    let drops = (verdict == Verdict::Drop).into();
    let rules = hash_map(flows.len(), flows, baseline_rule { hits: 0, drops })?;
    Program::load(
        "baseline",
        BASELINE,
        "firewall",
        &[],
        &[("rules", rules.as_fd())],
    )
}

/// The baseline block list, which drops these sources.
pub fn baseline_block_list(prefixes: &[Ipv6Net]) -> Result<Program> {
    let keys = Vec::from_iter(prefixes.iter().map(|it| baseline_prefix {
        length: it.prefix_len().into(),
        address: it.addr().octets(),
    }));
    let (kind, rule) = (
        (MapType::LpmTrie, bpf::BPF_F_NO_PREALLOC),
        baseline_rule { hits: 0, drops: 1 },
    );
    let rules = filled_map(kind, keys.len(), &keys, rule)?;
    Program::load(
        "baseline",
        BASELINE,
        "block_list",
        &[],
        &[("rules", rules.as_fd())],
    )
}

/// The baseline router, which goes by the routes of the namespace that it is run in.
pub fn baseline_router() -> Result<Program> {
    Program::load("baseline", BASELINE, "router", &[], &[])
}

/// The baseline balancer, which forwards likewise. It has one service, and room for `sessions`.
pub fn baseline_balancer(
    key: baseline_key,
    service: baseline_service,
    sessions: usize,
) -> Result<Program> {
    let services = hash_map(1, &[key], service)?;
    let sessions = hash_map::<baseline_session>(2 * sessions, &[], bytemuck::Zeroable::zeroed())?;
    let maps = [
        ("services", services.as_fd()),
        ("sessions", sessions.as_fd()),
    ];
    Program::load("baseline", BASELINE, "balancer", &[], &maps)
}
