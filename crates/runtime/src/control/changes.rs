//! The commands' end of the requests for rules, backends, sessions and confirmed reloads.

use anyhow::{Result, bail};

use super::{Client, Reply, Request};
use crate::backends::Which;
use crate::changes::{Changed, Cursor, ListedBackend, RulesPage, Services, Ssh};
use crate::sessions::{Filter, Page};

impl Client {
    fn done(&self, request: &Request) -> Result<Vec<String>> {
        match self.call(request)? {
            Reply::Done { warnings } => Ok(warnings),
            _ => bail!("the instance did not say whether it has done that"),
        }
    }

    fn changed(&self, request: &Request) -> Result<Changed> {
        match self.call(request)? {
            Reply::Changed(changed) => Ok(changed),
            _ => bail!("the instance did not say which rules have changed"),
        }
    }

    /// Returns when all of `rules` hold, for so many `seconds` or for good.
    pub fn add_rules(
        &self,
        function: Option<String>,
        rules: Vec<String>,
        seconds: Option<u64>,
    ) -> Result<Changed> {
        self.changed(&Request::AddRules {
            function,
            rules,
            seconds,
            ssh: Ssh::of_caller(),
        })
    }

    /// Removes these added rules, or `all`.
    pub fn remove_rules(
        &self,
        function: Option<String>,
        rules: Vec<String>,
        all: bool,
    ) -> Result<Changed> {
        self.changed(&Request::RemoveRules {
            function,
            rules,
            all,
            ssh: Ssh::of_caller(),
        })
    }

    /// Up to `limit` added rules, from the first or from where an earlier page said.
    pub fn rules(
        &self,
        function: Option<String>,
        from: Option<Cursor>,
        limit: usize,
    ) -> Result<RulesPage> {
        match self.call(&Request::ListRules {
            function,
            from,
            limit,
        })? {
            Reply::Rules(page) => Ok(page),
            _ => bail!("the instance did not answer with its rules"),
        }
    }

    /// Returns when the services have `backend`, with any warnings.
    pub fn add_backend(
        &self,
        backend: Which,
        services: Services,
        weight: Option<u16>,
    ) -> Result<Vec<String>> {
        self.done(&Request::AddBackend {
            backend,
            services,
            weight,
        })
    }

    /// Returns when they have it no longer, likewise.
    pub fn remove_backend(&self, backend: Which, services: Services) -> Result<Vec<String>> {
        self.done(&Request::RemoveBackend { backend, services })
    }

    /// Every backend that the file or a command has named.
    pub fn backends(&self) -> Result<Vec<ListedBackend>> {
        match self.call(&Request::ListBackends)? {
            Reply::Backends { backends } => Ok(backends),
            _ => bail!("the instance did not answer with its backends"),
        }
    }

    /// Up to `limit` tracked connections, from 0 or from where an earlier page said.
    pub fn sessions(&self, filter: Filter, from: u64, limit: usize) -> Result<Page> {
        match self.call(&Request::Sessions {
            filter,
            from,
            limit,
        })? {
            Reply::Sessions(page) => Ok(page),
            _ => bail!("the instance did not answer with its sessions"),
        }
    }

    /// Ends the sessions that `filter` selects, and counts them.
    pub fn flush_sessions(&self, filter: Filter) -> Result<usize> {
        match self.call(&Request::FlushSessions { filter })? {
            Reply::Flushed { sessions } => Ok(sessions),
            _ => bail!("the instance did not say which sessions it has ended"),
        }
    }

    /// Returns when the configuration file holds as it is now, with any warnings. With
    /// `confirm_seconds`, it is rolled back unless [`Self::confirm`] comes in time.
    pub fn reload(&self, confirm_seconds: Option<u32>) -> Result<Vec<String>> {
        // An instance whose replies cannot be read may ignore that field, and never roll back.
        if confirm_seconds.is_some() {
            self.counters()?;
        }
        self.done(&Request::Reload {
            confirm_seconds,
            ssh: Ssh::of_caller(),
        })
    }

    /// Keeps the configuration that waits for this. Gives warnings.
    pub fn confirm(&self) -> Result<Vec<String>> {
        self.done(&Request::Confirm)
    }
}
