//! The placement that suits a machine, by what was measured on it.
//!
//! At each point of an experiment every placement is represented by one mode. One placement wins
//! there if all of its repeats are better than all of the others'.

use std::fmt::{self, Display, Formatter};

use twinpath_cli::bench::Mode;
use twinpath_core::config::{Placement, Wait};

use super::text::plain;
use super::{Better, Machine, Metric, Outcome, Results, Row, Summary};

/// One repeat has no spread, and wins only by more than this factor.
const SINGLE_LEAD: f64 = 2.0;

/// Each kind of traffic, and the experiments that have it.
const TRAFFIC: [(&str, &[&str]); 4] = [
    ("dropped", &["drop", "firewall", "blocklist"]),
    ("passing", &["macswap", "router", "balancer"]),
    ("local", &["local", "memcached"]),
    ("mixed", &["flood", "memcached-mixed"]),
];

/// A mode, and under `split` what its contender's name says of steering.
#[derive(Clone, Copy, PartialEq)]
struct Choice(Mode, &'static str);

const BY_QUEUE: &str = " by queue";
const BY_FLOW: &str = " by flow";
/// Within a placement, a later one takes more of the machine, and must be clearly better.
const CHOICES: [Choice; 10] = [
    Choice(Mode::Xdp, ""),
    Choice(Mode::XdpSk, ""),
    Choice(Mode::XdpSkSysc, ""),
    Choice(Mode::AfXdpPoll, ""),
    Choice(Mode::AfXdpSysc, ""),
    Choice(Mode::AfXdp, ""),
    Choice(Mode::Hybrid, ""),
    Choice(Mode::Split, BY_QUEUE),
    Choice(Mode::Split, ""),
    Choice(Mode::Split, BY_FLOW),
];

/// What the experiments of one machine say.
pub struct Advice {
    pub(super) findings: Vec<Finding>,
}

/// What they say of one kind of traffic.
pub(super) struct Finding {
    pub traffic: &'static str,
    /// `None` if it is open, or was not measured.
    mode: Option<Choice>,
    measured: bool,
    /// The points that another placement won.
    exceptions: Vec<(Choice, String)>,
    /// A line for each point, or what is missing.
    pub reasons: Vec<String>,
}

struct Contest {
    leader: Choice,
    is_clear: bool,
    /// The experiment and its point.
    point: String,
    reason: String,
}

#[derive(Clone, Copy)]
struct Entrant<'a> {
    mode: Choice,
    row: &'a Row,
    summary: Summary,
}

impl Advice {
    /// Runs on like machines count together.
    pub fn for_each_machine(runs: &[Results]) -> Vec<(&Machine, Self)> {
        let mut all: Vec<(&Machine, Self)> = Vec::new();
        // A run of `bench functions` has no ports, and tells nothing of them.
        let has_ports = |run: &&Results| !run.machine.driver.is_empty();
        let wired: Vec<_> = runs.iter().filter(has_ports).collect();
        for run in wired
            .iter()
            .copied()
            .chain(runs.first().filter(|_| wired.is_empty()))
        {
            if all.iter().all(|(known, _)| **known != run.machine) {
                let like = runs.iter().filter(|other| other.machine == run.machine);
                let experiments: Vec<_> = like.flat_map(|it| &it.experiments).collect();
                all.push((&run.machine, Self::new(&experiments)));
            }
        }
        all
    }

    /// From the experiments of `bench suite`; any others are passed over.
    pub fn new(experiments: &[&Outcome]) -> Self {
        let finding = |(traffic, names): (_, &[&str])| {
            let own = experiments
                .iter()
                .filter(|it| names.contains(&&it.name[..]));
            Finding::new(traffic, names, own.flat_map(|it| contests(it)).collect())
        };
        Self {
            findings: TRAFFIC.map(finding).into(),
        }
    }

    /// Each configuration that suits some traffic, after what it is for.
    pub(super) fn configurations(&self) -> Vec<(String, String)> {
        let mut groups: Vec<(Choice, [Vec<&str>; 2])> = Vec::new();
        let kinds = self.findings.iter();
        let kinds = kinds.filter_map(|it| Some((it.mode?, 0, it.traffic)));
        let points = self.findings.iter().flat_map(|it| &it.exceptions);
        let points = points.map(|(choice, point)| (*choice, 1, &point[..]));
        for (choice, list, name) in kinds.chain(points) {
            let at = groups.iter().position(|(known, _)| *known == choice);
            let at = at.unwrap_or_else(|| {
                groups.push((choice, Default::default()));
                groups.len() - 1
            });
            groups[at].1[list].push(name);
        }
        if groups.is_empty() {
            let why = "These results settle nothing, so keep the default:";
            return vec![(why.into(), "[dataplane]\nplacement = \"auto\"".into())];
        }
        let describe = |(choice, [kinds, points]): (Choice, [Vec<&str>; 2])| {
            let purposes = [
                listed(&kinds).map(|kinds| format!("{kinds} traffic")),
                listed(&points).map(|points| format!("traffic as in {points}")),
            ];
            let purposes: Vec<_> = purposes.into_iter().flatten().collect();
            (
                format!("For {}:", purposes.join(", and for ")),
                choice.configuration(),
            )
        };
        groups.into_iter().map(describe).collect()
    }
}

fn listed(names: &[&str]) -> Option<String> {
    Some(match names.split_last()? {
        (only, []) => (*only).into(),
        (last, rest) => format!("{} and {last}", rest.join(", ")),
    })
}

impl Choice {
    fn placement(self) -> Placement {
        self.0.placement()
    }

    fn configuration(self) -> String {
        let Self(mode, steering) = self;
        let mut lines = format!("[dataplane]\nplacement = \"{}\"", mode.placement());
        if matches!(mode, Mode::XdpSk | Mode::XdpSkSysc) {
            lines += "\nsockets = \"open\"";
        }
        if mode.wait() != Wait::Auto {
            lines += &format!("\nwait = \"{}\"", mode.wait());
        }
        if mode == Mode::Split && steering != BY_QUEUE {
            let value = if steering == BY_FLOW { "flows" } else { "off" };
            lines += &format!("\n# and in each [[interface]]: steering = \"{value}\"");
        }
        lines
    }
}

impl Finding {
    fn new(traffic: &'static str, names: &[&str], contests: Vec<Contest>) -> Self {
        let winners = contests.iter().filter(|it| it.is_clear);
        let winners: Vec<_> = winners.map(|it| it.leader).collect();
        let wins = |of: Placement| winners.iter().filter(|it| it.placement() == of).count();
        // It must win more points than all other placements together.
        let modes = CHOICES.into_iter().rev();
        let modes = modes.filter(|mode| 2 * wins(mode.placement()) > winners.len());
        let mode = modes.max_by_key(|mode| winners.iter().filter(|it| *it == mode).count());
        let is_exception = |it: &&Contest| {
            it.is_clear && mode.is_none_or(|mode| mode.placement() != it.leader.placement())
        };
        let exceptions = contests.iter().filter(is_exception);
        let exceptions = exceptions.map(|it| (it.leader, it.point.clone())).collect();
        let measured = !contests.is_empty();
        let mut reasons: Vec<_> = contests.into_iter().map(|it| it.reason).collect();
        if !measured {
            let names = names.join(",");
            reasons.push(format!(
                "it takes two placements in `twinpath bench suite --only {names}`"
            ));
        }
        Self {
            traffic,
            mode,
            measured,
            exceptions,
            reasons,
        }
    }

    /// In a word or two.
    pub fn verdict(&self) -> String {
        match self.mode {
            Some(mode) if self.exceptions.is_empty() => mode.placement().to_string(),
            Some(mode) => format!("mostly {}", mode.placement()),
            None if !self.exceptions.is_empty() => "it depends".into(),
            None if self.measured => "open".into(),
            None => "not measured".into(),
        }
    }
}

/// One for each point at which two placements ran.
fn contests(outcome: &Outcome) -> Vec<Contest> {
    let mut points: Vec<_> = outcome.rows.iter().map(|row| row.at).collect();
    points.sort_by(|a, b| a.unwrap_or(0.0).total_cmp(&b.unwrap_or(0.0)));
    points.dedup();
    let named = |name: &str| outcome.metrics.iter().find(|metric| metric.name == name);
    let at_point = |at| {
        // One stall spoils a search, so the rate flat out may settle what that leaves open.
        let rates = [outcome.metrics.first(), named("flat_out")]
            .into_iter()
            .flatten();
        let mut all: Vec<_> = rates
            .clone()
            .filter_map(|it| contest(outcome, at, it))
            .collect();
        if all.iter().any(|(_, is_limited)| *is_limited) {
            let cpu = rates
                .last()
                .and_then(|rate| named(&format!("{}.cpu", rate.name)));
            all.extend(cpu.and_then(|it| contest(outcome, at, it)));
        }
        let clear = all.iter().position(|(contest, _)| contest.is_clear);
        (!all.is_empty()).then(|| all.swap_remove(clear.unwrap_or(0)).0)
    };
    points.into_iter().filter_map(at_point).collect()
}

/// Also tells whether the generator left it open.
fn contest(outcome: &Outcome, at: Option<f64>, metric: &Metric) -> Option<(Contest, bool)> {
    if metric.better == Better::Neither {
        return None;
    }
    let beats = |a: &Entrant, b: &Entrant| a.summary.beats(&b.summary, metric.better);
    let is_limited = |it: &Entrant| it.row.is_generator_limited(&metric.name);
    let mut entrants: Vec<Entrant> = Vec::new();
    for mode in CHOICES {
        let (name, mut rows) = (mode.0.contender() + mode.1, outcome.rows.iter());
        let row = rows.find(|row| row.at == at && row.contender == name);
        let Some((row, summary)) = row.and_then(|row| Some((row, row.summary(&metric.name)?)))
        else {
            continue;
        };
        let new = Entrant { mode, row, summary };
        match entrants
            .iter_mut()
            .find(|it| it.mode.placement() == mode.placement())
        {
            Some(known) if beats(&new, known) && !is_limited(known) => *known = new,
            Some(_) => {}
            None => entrants.push(new),
        }
    }
    entrants.sort_by(|a, b| a.summary.median.total_cmp(&b.summary.median));
    if metric.better == Better::Higher {
        entrants.reverse();
    }
    let [leader, second, ..] = &entrants[..] else {
        return None;
    };
    let limited = entrants[1..].iter().any(is_limited);
    let is_single = entrants.iter().any(|it| it.summary.repeats < 2);
    let trails = |other: &Entrant| {
        let (a, b) = (leader.summary.median, other.summary.median);
        beats(leader, other) || is_single && a.max(b) > SINGLE_LEAD * a.min(b)
    };
    let is_clear = !limited && entrants[1..].iter().all(trails);
    let doubt = if is_clear {
        ""
    } else if limited {
        "; open, as the generator was the limit"
    } else if is_single {
        "; open, as one repeat has no spread: give --repeats 3"
    } else {
        "; open, as that is within the spread"
    };
    let place = outcome
        .place(leader.row)
        .map(|place| format!(" at {place}"));
    let [first, next] = [leader, second].map(|it| {
        let figure = outcome.cell(it.row, metric).figure;
        format!("{}{} {figure}", it.mode.0.word(), it.mode.1)
    });
    let point = outcome.name.clone() + &place.unwrap_or_default();
    let Metric { name, unit, .. } = metric;
    let reason = format!("{point}: {first}, {next} {unit} ({name}){doubt}");
    let contest = Contest {
        leader: leader.mode,
        is_clear,
        point,
        reason,
    };
    Some((contest, limited))
}

impl Display for Advice {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "The placement that suits this machine")?;
        for finding in &self.findings {
            writeln!(f, "  {} traffic: {}", finding.traffic, finding.verdict())?;
            for reason in &finding.reasons {
                writeln!(f, "    {}", plain(reason))?;
            }
        }
        for (purpose, lines) in self.configurations() {
            writeln!(
                f,
                "\n{}\n  {}",
                plain(&purpose),
                lines.replace('\n', "\n  ")
            )?;
        }
        Ok(())
    }
}
