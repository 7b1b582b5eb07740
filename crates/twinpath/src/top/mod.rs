//! `twinpath top`.

mod live;
mod screen;
mod text;

use std::env;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use twinpath_cli::InstanceName;
use twinpath_core::control::Client;
use twinpath_daemon::activity::{Activity, MILLISECONDS};
use twinpath_daemon::control::Request;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    instance: InstanceName,
    /// Measure rates over this long, 0.1 to 10
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
    /// List up to this many rules, and as many backends
    #[arg(long, value_name = "COUNT", default_value_t = 20)]
    limit: usize,
    /// Measure once, and print JSON
    #[arg(long)]
    json: bool,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let milliseconds = text.parse().map(|it: f64| (it * 1e3).round() as u64).ok();
    let milliseconds = milliseconds.filter(|it| MILLISECONDS.contains(it));
    (milliseconds.map(Duration::from_millis)).ok_or("write a number from 0.1 to 10")
}

/// What the instance does in the `interval` from now, with up to `limit` of each list.
fn measure(client: &Client, interval: Duration, limit: usize) -> Result<Activity> {
    let milliseconds = interval.as_millis().try_into()?;
    client.ask(&Request::Activity {
        milliseconds,
        limit,
    })
}

pub fn run(out: &mut impl Write, args: Args) -> Result<()> {
    let client = Client::new(&args.instance.name);
    let is_dumb = env::var_os("TERM").is_some_and(|it| it == "dumb");
    if io::stdout().is_terminal() && !is_dumb && !args.json {
        return live::run(client, args.interval, args.limit);
    }
    let activity = measure(&client, args.interval, args.limit)?;
    if args.json {
        return crate::print_json(out, &activity);
    }
    writeln!(out, "{}", text::title(&activity))?;
    writeln!(out, "{}", text::placement(&activity))?;
    for section in text::sections(&activity) {
        write!(out, "\n{section}")?;
    }
    Ok(())
}
