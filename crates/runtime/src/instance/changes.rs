//! Answers the requests that change rules and backends.

use anyhow::Result;
use tracing::{debug, error};
use twinpath_datapath::kernel;
use twinpath_rules::rule::Action;

use super::Instance;
use crate::changes::backends::Edits;
use crate::changes::{Changed, Cursor, RecompiledSections, RulesPage, Ssh, rules};
use crate::workers::Workers;

/// As a reply has them.
pub(super) fn labelled(warnings: Vec<String>) -> Vec<String> {
    (warnings.into_iter().map(|text| format!("warning: {text}"))).collect()
}

impl Instance {
    pub(super) fn add_rules(
        &mut self,
        function: Option<&str>,
        lines: &[String],
        seconds: Option<u64>,
        ssh: Option<Ssh>,
    ) -> Result<Changed> {
        let (rules, added) = (rules::parse(lines)?, &mut self.changes.rules);
        let function = added.choose(&self.functions, function, false)?;
        let wait_for_packets = || {
            if let Err(cause) = kernel::wait_for_programs() {
                error!("{cause}");
            }
            self.workers.iter().for_each(Workers::settle);
        };
        let mut changed = added.add(function, &rules, seconds, wait_for_packets)?;
        debug!("rules added to {}: {}", changed.function, changed.changed);
        let locked_out = self.locked_out_by(&changed.function, &rules, ssh);
        changed.warnings = labelled([changed.warnings, locked_out].concat());
        Ok(changed)
    }

    pub(super) fn remove_rules(
        &mut self,
        function: Option<&str>,
        lines: &[String],
        all: bool,
        ssh: Option<Ssh>,
    ) -> Result<Changed> {
        let (rules, added) = (rules::parse(lines)?, &mut self.changes.rules);
        let function = added.choose(&self.functions, function, true)?;
        // The end of a ban shuts nobody out, and must stay cheap.
        let may_close = all || rules.iter().any(|it| it.action == Action::Allow);
        let mut changed = added.remove(function, rules, all);
        if may_close && changed.changed > 0 {
            changed.warnings.extend(self.locked_out(ssh));
        }
        changed.warnings = labelled(changed.warnings);
        Ok(changed)
    }

    pub(super) fn list_rules(
        &self,
        function: Option<&str>,
        from: Option<Cursor>,
        limit: usize,
    ) -> Result<RulesPage> {
        let added = &self.changes.rules;
        if function.is_some() {
            added.choose(&self.functions, function, true)?;
        }
        Ok(added.page(function, &from.unwrap_or_default(), limit))
    }

    /// Puts the configuration that runs to work again, with the backends as `edit` leaves them.
    pub(super) fn edit_backends(
        &mut self,
        edit: impl FnOnce(&mut Edits, &RecompiledSections) -> Result<Vec<String>>,
    ) -> Result<Vec<String>> {
        let mut edits = self.changes.backends.clone();
        let mut warnings = labelled(edit(&mut edits, &self.changes.sections)?);
        if !edits.differ(&self.changes.backends) {
            return Ok(warnings);
        }
        let before = std::mem::replace(&mut self.changes.backends, edits);
        let applied = self.apply_again(self.running(), "the backends have changed");
        self.changes.arm(false);
        if applied.is_err() {
            self.changes.backends = before;
        } else {
            warnings.extend(labelled(Vec::from_iter(self.changes.backends.save())));
        }
        Ok([warnings, applied?].concat())
    }
}
