//! Manual pages and shell completions, both made from the definition of the commands.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::args;

const SECTION: &str = "8";
/// The sections of the main page that no command defines.
const CLOSING: &str = include_str!("manual.roff");

pub fn completions(out: &mut impl Write, shell: Shell) -> Result<()> {
    // The generator would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut args::command(), "twinpath", &mut script);
    Ok(out.write_all(&script)?)
}

/// Writes `twinpath.8`, and a page for each command.
pub fn write(folder: &Path) -> Result<()> {
    let mut program = (args::command().after_help(None)).disable_help_subcommand(true);
    program.build();
    fs::create_dir_all(folder)
        .and_then(|()| write_pages(folder, &program, CLOSING))
        .with_context(|| format!("cannot write manual pages to {}", folder.display()))
}

fn write_pages(folder: &Path, command: &Command, closing: &str) -> io::Result<()> {
    let name = command.get_display_name().unwrap_or(command.get_name());
    let man = Man::new(command.clone())
        .title(name.to_uppercase())
        .section(SECTION)
        // An empty argument would be left out, and the next taken for the date.
        .date("\"\"")
        .source(concat!("twinpath ", env!("CARGO_PKG_VERSION")))
        .manual("System Manager's Manual");
    let mut page = Vec::new();
    man.render(&mut page)?;
    let page = with_values(&String::from_utf8_lossy(&page), command) + closing;
    fs::write(folder.join(man.get_filename()), page)?;

    let see_also = format!(".SH SEE ALSO\n.BR twinpath ({SECTION})\n");
    (command.get_subcommands().filter(|it| !it.is_hide_set()))
        .try_for_each(|command| write_pages(folder, command, &see_also))
}

/// The generator's synopsis has the options without their values. It is where each first appears.
fn with_values(page: &str, command: &Command) -> String {
    let options = command.get_opts().filter(|it| !it.is_hide_set());
    let options = options.filter_map(|it| Some((it.get_long()?, it.get_value_names()?.join(" "))));
    options.fold(page.into(), |page: String, (long, values)| {
        let option = format!(r"\fB--{long}\fR").replace('-', r"\-");
        page.replacen(&option, &format!(r"{option} \fI{values}\fR"), 1)
    })
}
