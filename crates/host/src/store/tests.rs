use std::os::unix::fs::MetadataExt;

use tempfile::TempDir;
use twinpath_lab::{SmallDisk, require_root};

use super::*;

const NOTES: Format = Format {
    file: "notes",
    version: 1,
};
/// The records `one` and `two`.
const JOURNAL_V1: &[u8] =
    b"twinpath\x01\0\0\0\0\0\0\0\x03\0\0\0\x00\x9a\xa9\x29one\x03\0\0\0\x97\x96\x0f\x42two";

fn with_file(content: &[u8]) -> Result<(TempDir, Store)> {
    let folder = TempDir::new()?;
    let store = Store::new(folder.path(), "edge");
    fs::create_dir(&store.folder)?;
    fs::write(store.path(NOTES), content)?;
    Ok((folder, store))
}

/// The records with a space between them, and whether that is all.
fn read(store: &Store) -> Result<(String, bool)> {
    let mut records = store.records(NOTES)?.context("there is no journal")?;
    let all = records.by_ref().collect::<Vec<_>>().join(&b' ');
    Ok((String::from_utf8(all)?, records.is_complete()))
}

#[test]
fn files_are_private_and_the_folder_is_there_only_with_them() -> Result<()> {
    let folder = TempDir::new()?;
    let store = Store::new(&folder.path().join("state"), "edge");
    assert_eq!(store.load::<u8>(NOTES)?, None);
    assert!(store.remove(NOTES));
    assert_eq!(fs::read_dir(&folder)?.count(), 0);

    assert!(store.save(NOTES, &7));
    assert_eq!(store.load(NOTES)?, Some(7));
    assert_eq!(fs::metadata(&store.folder)?.mode() & 0o777, 0o700);
    assert_eq!(fs::metadata(store.path(NOTES))?.mode() & 0o777, 0o600);
    assert!(store.remove(NOTES));
    assert!(!store.folder.exists());
    Ok(())
}

#[test]
fn files_of_version_1_open() -> Result<()> {
    let (_folder, store) = with_file(br#"{"version": 1, "content": ["one"]}"#)?;
    assert_eq!(store.load(NOTES)?, Some(["one".to_owned()]));
    fs::write(store.path(NOTES), JOURNAL_V1)?;
    assert_eq!(read(&store)?, ("one two".into(), true));
    Ok(())
}

#[test]
fn files_of_a_later_version_are_refused_and_kept() -> Result<()> {
    let document = br#"{"version": 2, "content": 7}"#;
    let (_folder, store) = with_file(document)?;
    let error = store.load::<u8>(NOTES).unwrap_err();
    assert!(format!("{error:#}").contains("format version 2"));
    assert!(store.save(NOTES, &8));

    let journal = b"twinpath\x02\0\0\0\0\0\0\0";
    fs::write(store.path(NOTES), journal)?;
    assert!(store.records(NOTES).is_err());
    assert!(store.journal(NOTES, None).append(b"one"));
    assert_eq!(fs::read(store.folder.join("notes.unread-1"))?, document);
    assert_eq!(fs::read(store.folder.join("notes.unread-2"))?, journal);
    Ok(())
}

#[test]
fn a_torn_record_is_cut_off_and_a_damaged_one_is_noticed() -> Result<()> {
    let (_folder, store) = with_file(b"")?;
    for torn in 1..=11 {
        fs::write(store.path(NOTES), &JOURNAL_V1[..JOURNAL_V1.len() - torn])?;
        assert!(store.journal(NOTES, store.records(NOTES)?).append(b"3"));
        assert_eq!(read(&store)?, ("one 3".into(), true));
    }
    let mut damaged = JOURNAL_V1.to_vec();
    *damaged.last_mut().unwrap() ^= 1;
    fs::write(store.path(NOTES), damaged)?;
    assert_eq!(read(&store)?, ("one".into(), false));
    assert!(store.journal(NOTES, store.records(NOTES)?).wants_rewrite());
    Ok(())
}

#[test]
fn a_damaged_byte_costs_one_record_and_the_file_is_kept() -> Result<()> {
    let (header, record) = (16, 11);
    for at in header..JOURNAL_V1.len() {
        let mut damaged = JOURNAL_V1.to_vec();
        damaged[at] ^= 0x40;
        let (_folder, store) = with_file(&damaged)?;
        let other = if at < header + record { "two" } else { "one" };
        assert_eq!(read(&store)?, (other.into(), false), "byte {at}");
        assert!(store.journal(NOTES, store.records(NOTES)?).rewrite(["new"]));
        assert_eq!(fs::read(store.folder.join("notes.damaged-1"))?, damaged);
        assert_eq!(fs::read_dir(&store.folder)?.count(), 2);
    }
    Ok(())
}

#[test]
fn garbage_to_the_end_is_no_torn_record() -> Result<()> {
    for kept in [16, 16 + 11] {
        let garbled = [&JOURNAL_V1[..kept], &[0xa5; 100]].concat();
        let (_folder, store) = with_file(&garbled)?;
        assert!(!read(&store)?.1);
        assert_eq!(fs::read(store.folder.join("notes.damaged-1"))?, garbled);
    }
    Ok(())
}

#[test]
fn what_is_appended_during_a_rewrite_is_in_both_files() -> Result<()> {
    let (_folder, store) = with_file(JOURNAL_V1)?;
    let mut journal = store.journal(NOTES, store.records(NOTES)?);
    journal.begin_rewrite();
    journal.copy(b"both");
    assert!(journal.append(b"three"));
    assert_eq!(read(&store)?.0, "one two three");
    assert!(journal.finish_rewrite() && journal.append(b"four"));
    assert_eq!(read(&store)?.0, "both three four");
    Ok(())
}

#[test]
fn a_full_disk_is_a_fault_until_the_file_has_caught_up() -> Result<()> {
    require_root!();
    let disk = SmallDisk::new()?;
    let store = Store::new(&disk.path(), "edge");
    let document = Format {
        file: "document",
        version: 1,
    };
    let mut journal = store.journal(NOTES, None);
    assert!(journal.append(b"one") && store.save(document, &1));
    disk.fill()?;

    assert!(!store.save(document, &2));
    assert!(!journal.append(&[b'x'; 1 << 17]) && !journal.append(b"three"));
    assert!(!journal.rewrite(["all"]) && !journal.is_complete());
    store.retry();
    assert_eq!(store.faults().len(), 2);
    assert_eq!(store.load(document)?, Some(1));
    assert_eq!(read(&store)?, ("one".into(), false));

    disk.make_room()?;
    store.retry();
    assert!(journal.rewrite(["all"]));
    assert_eq!(store.faults(), BTreeMap::new());
    assert_eq!(store.load(document)?, Some(2));
    assert_eq!(read(&store)?, ("all".into(), true));
    Ok(())
}
