//! Tells a file that a failed download has left from one that was edited.

use std::path::Path;

use twinpath_rules::diagnostic::Diagnostic;

/// Somebody may well halve a shorter list by hand.
const LEAST_JUDGED_RULES: usize = 10;
const TAIL_BYTES: usize = 128;
const HELP: &str =
    "if it is meant so, run `twinpath reload`, or end the file with the line `# EOF`";

/// What is known of a file's content.
#[derive(Default)]
pub struct Measure {
    pub bytes: u64,
    /// With those of the files that it includes.
    pub rules: usize,
    tail: Vec<u8>,
}

impl Measure {
    pub fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        // Without its zeros, UTF-16 is ASCII as far as this looks.
        let end = &bytes[bytes.len().saturating_sub(TAIL_BYTES)..];
        self.tail.extend(end.iter().filter(|&&byte| byte != 0));
        self.tail
            .drain(..self.tail.len().saturating_sub(TAIL_BYTES));
    }

    /// For a file that has no lines.
    pub fn forget_ending(&mut self) {
        self.tail.clear();
    }

    fn ends_its_line(&self) -> bool {
        matches!(self.tail.last(), Some(b'\n' | b'\r'))
    }

    fn is_marked_whole(&self) -> bool {
        let mut lines = (self.tail.trim_ascii_end()).rsplit(|it| b"\n\r".contains(it));
        let last = lines.next().unwrap_or_default().trim_ascii_start();
        matches!(last, [b'#' | b';', text @ ..] if text.trim_ascii().eq_ignore_ascii_case(b"EOF"))
    }

    /// `old` is the version that runs.
    pub fn check(&self, path: &Path, old: &Self) -> Result<(), Diagnostic> {
        let (had, has) = (old.rules, self.rules);
        let sign = if self.is_marked_whole() {
            return Ok(());
        } else if has == 0 && had > 0 {
            format!("has none of its {had} rules left")
        } else if had >= LEAST_JUDGED_RULES && has < had.div_ceil(2) {
            format!("has only {has} rules, where it had {had}")
        } else if old.is_marked_whole() && self.bytes < old.bytes {
            "has lost its last line, `# EOF`".into()
        } else if old.ends_its_line() && !self.ends_its_line() && !self.tail.is_empty() {
            "ends in the middle of a line".into()
        } else {
            return Ok(());
        };
        let message = format!("{} {sign}, as after a failed download", path.display());
        Err(Diagnostic::error(message, HELP))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use crate::loading::lists::including_a_list;
    use crate::loading::load;

    #[test]
    fn a_failed_download_is_told_from_an_edit() {
        let (_folder, main, list) = including_a_list();
        let rules = |count| "192.0.2.0/24\n".repeat(count);
        let utf16 = |text: String| {
            let marked = format!("\u{feff}{text}");
            Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes))
        };
        let cases: [(String, Vec<u8>, Option<&str>); 13] = [
            (rules(1), Vec::new(), Some("none of its 1")),
            (rules(20), "; rate limited\n".into(), Some("none of its")),
            (rules(20), "<html>\n".into(), Some("list:1:1")),
            (rules(20), rules(9).into(), Some("only 9")),
            (
                rules(20),
                (rules(18) + "192.0.2.0/2").into(),
                Some("middle"),
            ),
            (
                rules(20),
                (rules(28) + "192.0.2.0/2").into(),
                Some("middle"),
            ),
            (rules(20) + "; EOF\n", rules(19).into(), Some("last line")),
            (rules(20), rules(10).into(), None),
            (rules(9), rules(1).into(), None),
            (rules(20), utf16(rules(19)), None),
            (rules(20), "# EOF".into(), None),
            ("# EOF\n".into(), rules(1).into(), None),
            (rules(2) + "192.0.2.1", "192.0.2.1".into(), None),
        ];
        for (old, new, refusal) in cases {
            fs::write(&list, &old).unwrap();
            let running = load(&main).unwrap().config.sources;
            fs::write(&list, &new).unwrap();
            let said = running
                .guarding(|| load(&main))
                .err()
                .map(|it| it.to_string());
            assert_eq!(said.is_some(), refusal.is_some(), "{old:?} to {new:?}");
            assert!(
                said.zip(refusal)
                    .is_none_or(|(said, part)| said.contains(part))
            );
        }
        fs::write(&list, "").unwrap();
        assert!(load(&main).is_ok());
    }
}
