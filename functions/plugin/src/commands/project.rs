//! `twinpath new` and `twinpath build`.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use twinpath_core::config;
use twinpath_core::loading;
use twinpath_datapath::plugin;

/// Write a project for a function of your own, in C
#[derive(clap::Parser)]
#[command(name = "new")]
pub struct New {
    /// Of the function, and of its new folder
    #[arg(value_parser = function_name)]
    name: String,
}

/// Build such a function for both engines, into one file; needs clang
#[derive(clap::Parser)]
#[command(name = "build")]
pub struct Build {
    /// The function's C file, its folder, or a built file to build again
    #[arg(value_name = "SOURCE", default_value = ".")]
    source: PathBuf,
    /// The file to make [default: the source's, with .tpf for .c]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Do not ask this machine's verifier, even with the privileges to
    #[arg(long)]
    no_verify: bool,
}

fn function_name(name: &str) -> Result<String, String> {
    config::check_name(name).map_err(|why| why.to_string())?;
    if loading::is_built_in(name) {
        return Err("a built-in function has that name".into());
    }
    if name.contains('.') {
        return Err("leave out the `.`, which parts a function's name from a table's".into());
    }
    Ok(name.into())
}

pub fn new(out: &mut dyn Write, New { name }: &New) -> Result<()> {
    fs::create_dir(name).with_context(|| format!("cannot make the folder {name}"))?;
    for (file, text) in [
        (
            &*format!("{name}.c"),
            include_str!("../../template/function.c"),
        ),
        (
            "twinpath.toml",
            include_str!("../../template/twinpath.toml"),
        ),
        ("README.md", include_str!("../../template/README.md")),
    ] {
        let path = Path::new(name).join(file);
        fs::write(&path, text.replace("@NAME@", name))
            .with_context(|| format!("cannot write {}", path.display()))?;
        writeln!(out, "wrote {}", path.display())?;
    }
    Ok(writeln!(
        out,
        "next: cd {name} && twinpath build && twinpath check -c twinpath.toml"
    )?)
}

/// The one C file in `folder`.
fn source_in(folder: &Path) -> Result<PathBuf> {
    let name = folder.display();
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read {name}"))?;
    let paths = entries.flatten().map(|entry| entry.path());
    let sources: Vec<_> = paths
        .filter(|path| path.extension() == Some("c".as_ref()))
        .collect();
    match &sources[..] {
        [one] => Ok(one.strip_prefix(".").unwrap_or(one).into()),
        [] => bail!(
            "there is no C file in `{name}`\nhelp: name one; `twinpath new NAME` writes a project"
        ),
        _ => bail!(
            "there are several C files in `{name}`\nhelp: name one, as in `twinpath build NAME.c`"
        ),
    }
}

/// In one step, so that a reload never reads half of it.
fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().context("it is no file")?)?;
    file.write_all(bytes)?;
    file.as_file()
        .set_permissions(Permissions::from_mode(0o644))?;
    file.persist(path).map_err(|failed| failed.error)?;
    Ok(())
}

pub fn build(out: &mut dyn Write, args: Build) -> Result<()> {
    let source = match args.source.is_dir() {
        true => source_in(&args.source)?,
        false => args.source,
    };
    let is_built = plugin::FunctionFile::is_at(&source);
    let output = args.output.unwrap_or_else(|| match is_built {
        true => source.clone(),
        false => source.with_extension("tpf"),
    });
    let is_source = !is_built
        && fs::canonicalize(&output)
            .is_ok_and(|it| fs::canonicalize(&source).is_ok_and(|source| source == it));
    if is_source || fs::metadata(&output).is_ok_and(|it| !it.is_file()) {
        bail!(
            "the build would replace {}\nhelp: give the C file, and after `-o` a file to make",
            output.display()
        );
    }
    let (file, warnings) = plugin::compile(&source)?;
    if !warnings.is_empty() {
        twinpath_cli::complain(warnings);
    }
    let verified = match args.no_verify {
        true => Some("it is not verified".into()),
        false => crate::function::verify_file(&file)?,
    };
    replace(&output, &file.to_bytes())
        .with_context(|| format!("cannot write {}", output.display()))?;
    let verified = verified.unwrap_or("run this with sudo to have the verifier check it".into());
    Ok(writeln!(out, "built {}; {verified}", output.display())?)
}
