//! The names of the nftables chains that instances add. They never judge what a chain has passed.

pub const CHAIN: &str = "guard";
pub const UNTRANSLATED: &str = "untranslated";

pub fn table_name(instance: &str) -> String {
    format!("twinpath-{instance}")
}

pub(super) fn is_ours(table: &str, chain: &str) -> bool {
    table.starts_with(&table_name("")) && [CHAIN, UNTRANSLATED].contains(&chain)
}
