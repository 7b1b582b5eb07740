//! Which sessions a table had at some time, in a few MiB whatever its size.

/// Beyond so many sessions it keeps an even sample, and its counts are estimates.
const MOST: usize = 1 << 18;

#[derive(Default)]
pub struct Roll {
    /// It has one in two to this power of the records.
    thinning: u32,
    /// Each record's number and its session's fingerprint, in order.
    sessions: Vec<(usize, u64)>,
}

impl Roll {
    pub(super) fn of(sessions: impl Iterator<Item = (usize, u64)>) -> Self {
        let mut roll = Self::default();
        for session in sessions {
            while roll.sessions.len() == MOST {
                roll.thinning += 1;
                (roll.sessions).retain(|it| it.0.trailing_zeros() >= roll.thinning);
            }
            if session.0.trailing_zeros() >= roll.thinning {
                roll.sessions.push(session);
            }
        }
        roll
    }

    /// How many new sessions this one stands for. `None` if it is old, or not in the sample.
    pub(super) fn weight_if_new(&self, record: usize, fingerprint: u64) -> Option<u64> {
        (record.trailing_zeros() >= self.thinning
            && self.sessions.binary_search(&(record, fingerprint)).is_err())
        .then_some(1 << self.thinning)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_table_is_counted_and_a_large_one_estimated() {
        for (size, slack) in [(1000, 0), (MOST, 0), (5 * MOST, 100)] {
            let roll = Roll::of((0..size).map(|record| (record, 0)));
            assert!(roll.sessions.capacity() <= MOST);
            // Every seventh session has been replaced.
            let now = (0..size).map(|record| (record, u64::from(record % 7 == 0)));
            let new: u64 = now.filter_map(|(at, it)| roll.weight_if_new(at, it)).sum();
            assert!(
                new.abs_diff(size.div_ceil(7) as u64) <= slack,
                "{new} of {size}"
            );
        }
    }
}
