//! Why a request is refused.

use std::fmt;

use crate::ie::FailedRule;
use crate::{Cause, IeType};

/// A fault in a message, with all that its response must say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error {
    /// For the Cause IE.
    pub cause: Cause,
    /// For the Offending IE.
    pub ie: Option<IeType>,
    /// For the Failed Rule ID.
    pub rule: Option<FailedRule>,
    /// For people. It is not sent.
    pub why: &'static str,
}

impl Error {
    /// A fault of the request as a whole.
    pub fn new(cause: Cause, why: &'static str) -> Self {
        Self {
            cause,
            ie: None,
            rule: None,
            why,
        }
    }

    /// A fault of one IE.
    pub fn in_ie(cause: Cause, ie: IeType, why: &'static str) -> Self {
        let ie = Some(ie);
        Self {
            ie,
            ..Self::new(cause, why)
        }
    }

    /// A mandatory IE is absent.
    pub fn missing(ie: IeType) -> Self {
        Self::in_ie(Cause::MANDATORY_IE_MISSING, ie, "it must be present")
    }

    /// A rule that is well formed, and cannot be applied.
    pub fn in_rule(rule: FailedRule, why: &'static str) -> Self {
        let rule = Some(rule);
        Self {
            rule,
            ..Self::new(Cause::RULE_FAILURE, why)
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.cause)?;
        if let Some(rule) = self.rule {
            write!(f, "{rule}: ")?;
        }
        if let Some(ie) = self.ie {
            write!(f, "IE {ie}: ")?;
        }
        f.write_str(self.why)
    }
}

impl std::error::Error for Error {}
