//! A function's settings, as the configuration has them.

use std::collections::BTreeMap;
use std::fmt::Debug;

use anyhow::Result;
use twinpath_datapath::Dataplane;

use super::{AsAny, Function, Functions};
use crate::addresses::{Resolved, Resolver};
use crate::claims::Claims;
use crate::settings::Interface;

#[allow(unused_variables)]
pub trait Section: Value + Debug + Send + Sync {
    fn claims(&self) -> Claims;

    /// Compiles it, on any thread. What it takes over from [`Build::previous`] must go on working.
    fn build(&self, build: &Build) -> Result<Box<dyn Function>>;

    /// Whether it is kept, to be built again when the host or a command changes what it comes to.
    /// Other sections are freed, so that nobody holds on to millions of rules.
    fn is_rebuilt(&self) -> bool {
        false
    }

    /// Takes the addresses that it wants from the host. It must be [rebuilt](Self::is_rebuilt).
    fn resolve(&mut self, name: &str, resolver: &mut Resolver) {}

    /// A few words for `check`.
    fn describe(&self) -> Option<String> {
        None
    }

    /// Whether `check` builds it, to find what is beyond a limit.
    fn is_built_by_check(&self) -> bool {
        true
    }

    fn runs_in_kernel(&self) -> bool {
        true
    }
}

/// What `Clone` and `PartialEq` give a [`Section`].
pub trait Value: AsAny {
    fn copy(&self) -> Box<dyn Section>;
    fn equals(&self, other: &dyn Section) -> bool;
}

impl<T: Section + Clone + PartialEq> Value for T {
    fn copy(&self) -> Box<dyn Section> {
        Box::new(self.clone())
    }

    fn equals(&self, other: &dyn Section) -> bool {
        other.as_any().downcast_ref() == Some(self)
    }
}

impl Clone for Box<dyn Section> {
    fn clone(&self) -> Self {
        self.copy()
    }
}

impl PartialEq for dyn Section {
    fn eq(&self, other: &Self) -> bool {
        self.equals(other)
    }
}

pub struct Build<'a> {
    /// The function's name in chains, and for its pins.
    pub name: &'a str,
    pub dataplane: &'a Dataplane,
    pub max_sessions: u32,
    pub interfaces: &'a [Interface],
    /// All of the configuration's.
    pub sections: &'a Sections,
    /// Those that run now.
    pub old: &'a Functions,
    /// Those of `sections` that have been built already.
    pub built: &'a Functions,
}

impl Build<'_> {
    /// The function that this one replaces, if that is a `T`.
    pub fn previous<T: Function>(&self) -> Option<&T> {
        self.old.find(self.name)?.downcast()
    }
}

/// By the functions' names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sections(BTreeMap<String, Box<dyn Section>>);

impl Sections {
    pub fn insert(&mut self, name: &str, section: Box<dyn Section>) {
        self.0.insert(name.into(), section);
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&String, &dyn Section) -> bool) {
        self.0.retain(|name, section| keep(name, &**section));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &dyn Section)> + Clone {
        self.0.iter().map(|(name, section)| (name, &**section))
    }

    pub fn get<T: Section>(&self, name: &str) -> Option<&T> {
        (**self.0.get(name)?).as_any().downcast_ref()
    }

    pub fn of<T: Section>(&self) -> impl Iterator<Item = (&String, &T)> + Clone {
        (self.iter()).filter_map(|(name, it)| Some((name, it.as_any().downcast_ref()?)))
    }

    pub fn of_mut<T: Section>(&mut self) -> impl Iterator<Item = (&String, &mut T)> {
        let all = self.0.iter_mut();
        all.filter_map(|(name, it)| Some((name, (**it).as_any_mut().downcast_mut()?)))
    }

    /// Copies of those that are [rebuilt](Section::is_rebuilt).
    pub fn rebuilt(&self) -> Self {
        let rebuilt = self.iter().filter(|(_, it)| it.is_rebuilt());
        Self(
            rebuilt
                .map(|(name, it)| (name.clone(), it.copy()))
                .collect(),
        )
    }

    /// It reads every rule, so keep the result.
    pub fn claims(&self) -> BTreeMap<String, Claims> {
        (self.iter().map(|(name, it)| (name.clone(), it.claims()))).collect()
    }

    /// Fills in the host's present addresses, in sections as the file has them.
    pub fn resolve(&mut self, links: &twinpath_host::Links) -> Resolved {
        let rebuilt = self.iter().filter(|(_, it)| it.is_rebuilt());
        let mut resolver = Resolver::new(links, rebuilt.map(|(name, it)| (name, it.claims())));
        for (name, section) in &mut self.0 {
            section.resolve(name, &mut resolver);
        }
        resolver.finish()
    }
}
