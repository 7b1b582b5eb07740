//! The policy on traces: traffic from the published experiments, on a machine with their costs.

use super::policy::Choice::{self, Hybrid, Kernel, KernelWithSockets, Split, User};
use super::policy::{Sample, Setting, State};

const PULSE: f64 = 0.1;
const MILLION: f64 = 1e6;
/// What opening or closing zero-copy sockets is taken to cost, in CPU seconds.
const RESET: f64 = 0.05;

/// An XL710 on one core.
const NIC: Setting = Setting {
    native: true,
    zero_copy: true,
    steers: false,
    firewall_at_head: true,
    cores: 1,
    cache_bytes: 1_048_576.0,
};
const NO_FIREWALL: Setting = Setting {
    firewall_at_head: false,
    ..NIC
};
const FOUR_CORES: Setting = Setting { cores: 4, ..NIC };
const STEERING: Setting = Setting {
    steers: true,
    ..FOUR_CORES
};

/// Packets a second, and their cost in nanoseconds in XDP and over AF_XDP.
#[derive(Clone, Copy, Default)]
struct Class(f64, [f64; 2]);

#[derive(Clone, Copy, Default)]
struct Traffic {
    dropped: Class,
    through: Class,
    local: Class,
    rules: f64,
}

fn class(mpps: f64, [kernel_mpps, user_mpps]: [f64; 2]) -> Class {
    Class(mpps * MILLION, [1e3 / kernel_mpps, 1e3 / user_mpps])
}

// Published rates on one core, in Mpps.
const DROP: [f64; 2] = [21.4, 14.1];
const FORWARD: [f64; 2] = [9.3, 12.1];
const FEW_RULES: [f64; 2] = [9.9, 7.8];
const MILLION_RULES: [f64; 2] = [2.7, 4.0];
const FEW_SESSIONS: [f64; 2] = [5.7, 6.4];
const MILLION_SESSIONS: [f64; 2] = [1.9, 2.4];
// Of these only the ratio is published, or follows from a published crossing.
const FIREWALL_AND_BALANCER: [f64; 2] = [9.3, 12.1];
const TO_THE_STACK: [f64; 2] = [0.91, 0.36];
const MEMCACHED: [f64; 2] = [0.254, 0.2];

impl Traffic {
    fn dropped(self, mpps: f64, rates: [f64; 2], rules: f64) -> Self {
        let dropped = class(mpps, rates);
        Self {
            dropped,
            rules,
            ..self
        }
    }

    fn through(self, mpps: f64, rates: [f64; 2]) -> Self {
        let through = class(mpps, rates);
        Self { through, ..self }
    }

    fn local(self, mpps: f64, rates: [f64; 2]) -> Self {
        let local = class(mpps, rates);
        Self { local, ..self }
    }

    /// In cores.
    fn load(&self, choice: Choice) -> f64 {
        let [dropped, through, local] = [self.dropped, self.through, self.local]
            .map(|Class(rate, costs)| costs.map(|ns| rate * ns / 1e9));
        match choice {
            Kernel => dropped[0] + through[0] + local[0],
            KernelWithSockets => dropped[0] / 1.21 + through[0] * 9.3 / 2.5 + local[0] / 0.78,
            User => dropped[1] + through[1] + local[1],
            Hybrid => dropped[0] + through[1] / 0.8 + local[1],
            Split => dropped[1] + through[1] + local[0],
        }
    }
}

fn traffic() -> Traffic {
    Traffic::default()
}

/// So many of 8 Mpps meet 1K drop rules, and the rest are balanced.
fn mixed(dropped: f64) -> Traffic {
    (traffic().dropped(8.0 * dropped, FEW_RULES, 1e3))
        .through(8.0 * (1.0 - dropped), FIREWALL_AND_BALANCER)
}

fn balanced(mpps: f64) -> Traffic {
    traffic().through(mpps, FEW_SESSIONS)
}

struct Run {
    setting: Setting,
    state: State,
    noise: fastrand::Rng,
    seconds: f64,
    cpu_seconds: f64,
    sockets: bool,
    moves: Vec<(f64, Choice)>,
}

impl Run {
    fn on(setting: Setting) -> Self {
        Self {
            setting,
            state: State::default(),
            noise: fastrand::Rng::with_seed(4),
            seconds: 0.0,
            cpu_seconds: 0.0,
            sockets: false,
            moves: Vec::new(),
        }
    }

    /// Each figure of each sample is off by up to 10%.
    fn feed(&mut self, seconds: f64, traffic: Traffic) -> Choice {
        for _ in 0..(seconds / PULSE).round() as usize {
            let choice = self.state.choice;
            let runs = match choice {
                Kernel if self.sockets => KernelWithSockets,
                _ => choice,
            };
            let cpu_seconds = traffic.load(runs) * PULSE;
            let mut noisy = |value: f64| value * (0.9 + 0.2 * self.noise.f64());
            let sample = Sample {
                seconds: PULSE,
                dropped: noisy(traffic.dropped.0 * PULSE),
                through: noisy(traffic.through.0 * PULSE),
                local: noisy(traffic.local.0 * PULSE),
                cpu_seconds: noisy(cpu_seconds),
                rule_bytes: noisy(traffic.rules * 64.0),
                table_bytes: traffic.rules * 64.0,
            };
            self.state = self.state.next(&self.setting, &sample);
            self.seconds += PULSE;
            self.cpu_seconds += cpu_seconds;
            if self.state.choice != choice {
                self.moves.push((self.seconds, self.state.choice));
            }
            let sockets =
                self.state.choice != Kernel || self.sockets && !self.state.wants_sockets_closed();
            if std::mem::replace(&mut self.sockets, sockets) != sockets {
                self.cpu_seconds += RESET;
            }
        }
        self.state.choice
    }
}

#[test]
fn it_picks_the_published_winner_from_any_start() {
    let t = traffic();
    let copying = Setting {
        zero_copy: false,
        ..NIC
    };
    let memcached = t.local(0.3, MEMCACHED);
    #[rustfmt::skip]
    let rows = [
        ("dropped, MAC swap", NO_FIREWALL, t.dropped(14.0, DROP, 0.0), KernelWithSockets),
        ("dropped, few rules", NIC, t.dropped(7.0, FEW_RULES, 100.0), KernelWithSockets),
        ("dropped, 1M rules", NIC, t.dropped(2.7, MILLION_RULES, 1e6), User),
        ("passed through, MAC swap", NO_FIREWALL, t.through(9.0, FORWARD), User),
        ("the same in copy mode", copying, t.through(9.0, [9.3, 1.17]), Kernel),
        ("balancer, few sessions", NO_FIREWALL, balanced(5.0), User),
        ("balancer, 1M sessions", NO_FIREWALL, t.through(1.9, MILLION_SESSIONS), User),
        ("CPU demand, dropped", NO_FIREWALL, t.dropped(0.9, [0.955, 0.934], 0.0), KernelWithSockets),
        ("CPU demand, passed through", NO_FIREWALL, t.through(0.9, [0.903, 0.924]), User),
        ("local, up to the stack", NIC, t.local(0.9, TO_THE_STACK), Kernel),
        ("local, memcached", NIC, t.local(0.25, MEMCACHED), Kernel),
        ("nothing dropped", NIC, mixed(0.0), User),
        ("half dropped", NIC, mixed(0.5), User),
        ("80% dropped", NIC, mixed(0.8), Hybrid),
        ("95% dropped", NIC, mixed(0.95), Hybrid),
        ("both, no steering", FOUR_CORES, memcached.through(9.0, FEW_SESSIONS), Kernel),
        ("both, by queue, 5 Mpps", STEERING, memcached.through(5.0, FEW_SESSIONS), Kernel),
        ("both, by queue, 9 Mpps", STEERING, memcached.through(9.0, FEW_SESSIONS), Split),
    ];
    for (row, setting, traffic, winner) in rows {
        for start in [t, balanced(5.0), mixed(0.9), t.local(0.9, TO_THE_STACK)] {
            let mut run = Run::on(setting);
            run.feed(10.0, start);
            assert_eq!(run.feed(10.0, traffic), winner, "{row}: {}", run.state.why);
            let moves = run.moves.len();
            run.feed(300.0, traffic);
            assert_eq!(run.moves[moves..], [], "{row}");
        }
    }
}

/// The published rates of I/O, with the nanoseconds that docs/performance.md gives each engine.
#[test]
fn it_tries_only_the_winner_at_twinpath_s_own_costs() {
    let with = |io: [f64; 2], ns: [f64; 2]| [0, 1].map(|it| 1e3 / (1e3 / io[it] + ns[it]));
    let dropping = |rules, ns| traffic().dropped(12.0, with(DROP, ns), rules);
    let balancing = |ns| traffic().through(4.0, with(FORWARD, ns));
    for (traffic, winner) in [
        (dropping(1e3, [12.0, 12.0]), KernelWithSockets),
        (dropping(4e4, [16.0, 16.0]), KernelWithSockets),
        (dropping(8e4, [29.0, 16.0]), KernelWithSockets),
        (dropping(32e4, [140.0, 20.0]), User),
        (balancing([60.0, 40.0]), User),
        (balancing([313.0, 50.0]), User),
    ] {
        let mut run = Run::on(NIC);
        run.feed(200.0, traffic);
        let tried = Vec::from_iter(run.moves.iter().map(|it| it.1));
        assert_eq!(tried, [winner], "{} rules", traffic.rules);
        let loads = [Kernel, KernelWithSockets, User].map(|it| traffic.load(it));
        assert!(loads.iter().all(|&it| traffic.load(winner) <= it));
    }
}

#[test]
fn it_does_not_flap_at_a_threshold() {
    let memcached = traffic().local(0.3, MEMCACHED);
    let even = [5.0, 5.0];
    type Around = Box<dyn Fn(f64) -> Traffic>;
    let thresholds: [(&str, Setting, Choice, Around); 6] = [
        ("load", NIC, User, Box::new(|x| balanced(2.85 * x))),
        ("dropped", NIC, Hybrid, Box::new(|x| mixed(0.75 * x))),
        (
            "survivors",
            NIC,
            Hybrid,
            Box::new(|x| mixed(1.0 - 0.02 * x)),
        ),
        (
            "local",
            NIC,
            Kernel,
            Box::new(|x| balanced(4.9).local(0.1 * x, [0.91, 0.8])),
        ),
        (
            "rules",
            NIC,
            User,
            Box::new(move |x| traffic().dropped(5.0, even, 131_072.0 * x)),
        ),
        (
            "pass-through",
            STEERING,
            Split,
            Box::new(move |x| memcached.through(7.5 * x, FEW_SESSIONS)),
        ),
    ];
    for (name, setting, above, around) in thresholds {
        // Faster than any dwell, and slower than all.
        for period in [0.2, 1.0, 20.0] {
            let mut run = Run::on(setting);
            while run.seconds < 600.0 {
                run.feed(period, around(0.95));
                run.feed(period, around(1.05));
            }
            // Before it crosses, it may try one placement and go back.
            let moves = &run.moves;
            assert!(moves.len() <= 3, "{name}, {period} s: {moves:?}");
            assert_eq!(run.state.choice, above, "{name}, {period} s: {moves:?}");
        }
    }
}

#[test]
fn it_answers_a_flood_within_a_second() {
    for before in [0.1, 4.0] {
        let calm = traffic().through(before, FIREWALL_AND_BALANCER);
        let mut run = Run::on(NIC);
        run.feed(30.0, calm);
        let flood = calm.dropped(5.0 * before.max(1.0), FEW_RULES, 1e3);
        let flood = flood.through(before.max(0.3), FIREWALL_AND_BALANCER);
        assert_eq!(run.feed(0.9, flood), Hybrid, "after {before} Mpps");
    }
}

#[test]
fn a_flood_in_pulses_moves_it_once() {
    let mut run = Run::on(NIC);
    run.feed(10.0, mixed(0.0));
    for _ in 0..100 {
        run.feed(1.5, mixed(0.95));
        run.feed(1.0, mixed(0.0));
    }
    let moves: Vec<_> = run.moves.iter().map(|(_, to)| *to).collect();
    assert_eq!(moves, [User, Hybrid]);
}

#[test]
fn it_gives_the_cores_back() {
    let mut run = Run::on(NIC);
    assert_eq!(run.feed(10.0, balanced(5.0)), User);
    assert_eq!(run.feed(3.0, traffic()), User, "a pause is not the end");
    assert_eq!(run.feed(10.0, balanced(5.0)), User);
    // A worker that spins takes as much CPU as before.
    assert_eq!(run.feed(7.0, traffic().through(0.1, [5.7, 0.1])), Kernel);
    let why = run.state.why.to_string();
    assert!(
        why.contains("too light") && why.contains("100% passing"),
        "{why}"
    );
}

#[test]
fn a_pause_in_the_traffic_does_not_spare_a_move_its_trial() {
    let slow_workers = traffic().through(4.0, [5.0, 2.5]);
    let mut run = Run::on(NIC);
    assert_eq!(run.feed(2.6, slow_workers), User);
    assert_eq!(run.feed(1.0, traffic()), User);
    assert_eq!(run.feed(3.0, slow_workers), Kernel);
}

#[test]
fn it_goes_back_from_what_measures_worse_and_tries_ever_less_often() {
    let slow_workers = traffic().through(4.0, [5.0, 2.5]);
    let mut run = Run::on(NIC);
    assert_eq!(run.feed(3.0, slow_workers), User);
    assert_eq!(run.feed(2.0, slow_workers), Kernel);
    let why = run.state.why.to_string();
    assert!(why.starts_with("`user` was tried, and took "), "{why}");

    run.feed(1000.0, slow_workers);
    let tries = run.moves.iter().filter(|(_, to)| *to == User);
    let minutes: Vec<_> = tries.map(|(at, _)| (at / 60.0) as u32).collect();
    assert_eq!(minutes, [0, 1, 3, 7, 15]);
    let always_kernel = slow_workers.load(Kernel) * run.seconds;
    assert!(run.cpu_seconds < 1.05 * always_kernel);

    assert_eq!(
        run.feed(5.0, balanced(9.0)),
        User,
        "other traffic, another try"
    );
}

#[test]
fn a_changing_mix_costs_within_5_percent_of_the_best_fixed_placement() {
    let t = traffic();
    let (light, local) = (
        balanced(0.05),
        t.local(0.2, MEMCACHED).through(0.5, FEW_SESSIONS),
    );
    let cold = t.dropped(2.7, MILLION_RULES, 1e6);
    let days = [
        vec![light, balanced(5.0), mixed(0.9), balanced(5.0), local, cold],
        // One placement is right nearly throughout, so that each delay counts.
        vec![balanced(5.0), mixed(0.3), cold, balanced(6.0), mixed(0.8)],
        vec![local, light, mixed(0.99), local, balanced(3.0), local],
    ];
    for day in days {
        const PHASE: f64 = 60.0;
        let mut run = Run::on(NIC);
        for &traffic in &day {
            run.feed(PHASE, traffic);
        }
        let fixed = [Kernel, KernelWithSockets, User, Hybrid]
            .map(|choice| day.iter().map(|t| t.load(choice) * PHASE).sum::<f64>());
        let best = fixed.into_iter().fold(f64::MAX, f64::min);
        let ratio = run.cpu_seconds / best;
        println!("{ratio:.3} of the best fixed placement, by {:?}", run.moves);
        assert!(ratio <= 1.05, "{ratio}");
    }
}
