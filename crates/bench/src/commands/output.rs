//! Files that are known to be writable before a long run, and are replaced only after it.

use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::results::Results;

#[derive(PartialEq)]
pub struct Output {
    /// Absolute, and without symbolic links.
    path: PathBuf,
}

impl Output {
    pub fn prepare(path: &Path) -> Result<Self> {
        let prepare = || {
            let output = Self {
                path: resolved(path)?,
            };
            // A full disk still takes an empty file.
            output.draft(b"\n")?;
            anyhow::Ok(output)
        };
        prepare().with_context(|| format!("cannot write {}", path.display()))
    }

    /// For a page or a plot, which must not take the place of figures.
    pub fn prepare_derived(path: &Path) -> Result<Self> {
        let output = Self::prepare(path)?;
        ensure!(
            Results::load(path).is_err(),
            "cannot write {}: it holds results, which would be lost",
            path.display()
        );
        Ok(output)
    }

    fn draft(&self, content: &[u8]) -> Result<NamedTempFile> {
        let folder = self.path.parent().context("it is not a file")?;
        let mut draft = tempfile::Builder::new()
            .permissions(PermissionsExt::from_mode(0o666))
            .tempfile_in(folder)
            // Without the draft's name, which means nothing to the user.
            .map_err(|error| std::io::Error::from(error.kind()))?;
        draft.as_file_mut().write_all(content)?;
        draft.as_file().sync_all()?;
        Ok(draft)
    }

    pub fn save(&self, content: &str) -> Result<()> {
        let save = || anyhow::Ok(self.draft(content.as_bytes())?.persist(&self.path)?);
        save().with_context(|| format!("cannot write {}", self.path.display()))?;
        Ok(())
    }
}

fn resolved(path: &Path) -> Result<PathBuf> {
    match fs::canonicalize(path) {
        Ok(real) => {
            ensure!(real.is_file(), "it is not a file");
            Ok(real)
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let whole = path::absolute(path)?;
            let parts = whole.parent().zip(whole.file_name());
            let ends_in = |name: &[u8]| path.as_os_str().as_bytes().ends_with(name);
            let parts = parts.filter(|(_, name)| ends_in(name.as_bytes()));
            let (folder, name) = parts.context("it names a folder")?;
            Ok(fs::canonicalize(folder)?.join(name))
        }
        Err(error) => Err(error.into()),
    }
}

/// Keeps `json` in a temporary file, or failing that prints it. Tells where it is.
pub fn rescue(json: &str) -> String {
    let keep = || {
        let mut builder = tempfile::Builder::new();
        let mut file = builder.prefix("twinpath-").suffix(".json").tempfile()?;
        file.write_all(json.as_bytes())?;
        anyhow::Ok(file.keep()?.1)
    };
    match keep() {
        Ok(path) => format!("the results are in {}", path.display()),
        Err(_) => {
            let _ = std::io::stderr().write_all(json.as_bytes());
            "the results are printed above".into()
        }
    }
}
