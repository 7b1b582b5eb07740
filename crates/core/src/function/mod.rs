//! The traits of a built-in function.
//!
//! | trait | there is one for | it lives |
//! |---|---|---|
//! | [`Kind`](crate::kind::Kind) | each type of function | as long as the program |
//! | [`Section`] | each function in a configuration | until that is compiled |
//! | [`Function`] | each of those, compiled | until a reload replaces it |
//! | [`Manager`](crate::manager::Manager) | each kind that wants one, in a running instance | through reloads |

mod compiled;
mod section;

use std::any::Any;

pub use self::compiled::{Compiled, Filter, Function, Functions, HotRules, Offloaded, RuleRef};
pub use self::section::{Build, Section, Sections};

/// Lets a kind find its own types behind these traits.
pub trait AsAny: Any {
    fn as_any(&self) -> &dyn Any;
    fn as_any_mut(&mut self) -> &mut dyn Any;
}

impl<T: Any> AsAny for T {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }
}

/// For [`Section::describe`]: `1 rule`, `2 rules`.
pub fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
