//! The services' backends and Maglev tables, which change while packets read them.
//!
//! Each backend has a row, with rows to spare, and a table's slots name rows. A table takes
//! milliseconds to make. So a row that takes no new flows is closed at once, and names an heir for
//! the slots that still lead to it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use twinpath_datapath::layout::{self, balancer_backend, balancer_service};
use twinpath_datapath::{Array, Dataplane, Result, raw_addr};

use super::choices::Recipe;
use crate::maglev::TABLE_SIZE;
use crate::service::{Backend, Mode, Service};

const NOBODY: u32 = layout::BALANCER_NOBODY;
const OPEN: u32 = 0;
/// A change to so few services makes their tables at once. For more, a thread does.
const FEW_TABLES: usize = 8;
/// By then, no packet has a row that no table names.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Rows {
    pub maglev: Array,
    pub backends: Array,
    state: Mutex<State>,
}

struct State {
    /// By service.
    places: Vec<Place>,
    /// The services whose table nobody has begun to make.
    due: BTreeSet<usize>,
    has_thread: bool,
}

/// What one service has of the arrays.
struct Place {
    first_word: usize,
    /// A slot has two to this power of bits.
    order: u32,
    first_row: usize,
    room: usize,
    /// Each one's backend, and since when the table has not named it.
    rows: Vec<(SocketAddr, Option<Instant>)>,
    recipe: Arc<Recipe>,
    is_written: bool,
}

fn words(order: u32) -> usize {
    (TABLE_SIZE << order).div_ceil(64)
}

fn raw(service: &Service, address: SocketAddr) -> balancer_backend {
    balancer_backend {
        address: raw_addr(address.ip()),
        port_be: match service.mode {
            Mode::Dsr => 0,
            _ => address.port().to_be().into(),
        },
        heir: NOBODY,
    }
}

/// Where the services lie, before the arrays are made.
#[derive(Default)]
pub(super) struct Layout {
    places: Vec<Place>,
    words: usize,
    /// The caller may append rows that are no service's.
    pub backends: Vec<balancer_backend>,
}

impl Layout {
    /// Gives an entry with only the fields that tell of its place.
    pub fn add(&mut self, service: &Service, recipe: Recipe) -> balancer_service {
        let count = service.backends.len();
        let order = (2..4).find(|order| count + count / 4 < 1 << (1 << order));
        let order = order.unwrap_or(4);
        let place = Place {
            first_word: self.words,
            order,
            first_row: self.backends.len(),
            room: (2 * count + 16).min(1 << (1 << order)),
            rows: (service.backends.iter().map(|it| (it.address, None))).collect(),
            recipe: recipe.into(),
            is_written: false,
        };
        let vacant = balancer_backend {
            heir: NOBODY,
            ..Zeroable::zeroed()
        };
        (self.backends).extend(service.backends.iter().map(|it| raw(service, it.address)));
        self.backends.resize(place.first_row + place.room, vacant);
        self.words += words(order);
        let entry = balancer_service {
            maglev: place.first_word as u32,
            slot_order: order as u8,
            first_backend: place.first_row as u32,
            ..Zeroable::zeroed()
        };
        self.places.push(place);
        entry
    }

    /// Makes the tables on all CPUs, except those that `old` has.
    pub fn build(self, dataplane: &Dataplane, old: Option<&Rows>) -> Result<Arc<Rows>> {
        let rows = Rows {
            maglev: dataplane.array::<u64>(self.words)?.share(),
            backends: dataplane.array_of(&self.backends)?,
            state: Mutex::new(State {
                due: (0..self.places.len()).collect(),
                places: self.places,
                has_thread: false,
            }),
        };
        old.inspect(|old| rows.copy_tables(old));
        let most = 1 + rows.state().due.len() / FEW_TABLES;
        twinpath_host::cpus::share(most, || while rows.make_next() {});
        for place in &rows.state().places {
            rows.open(place);
            rows.close(place);
        }
        Ok(rows.into())
    }
}

impl Rows {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    fn copy_tables(&self, old: &Self) {
        let known: HashMap<_, _> = {
            let places = &old.state().places;
            (places.iter().map(|it| it.recipe.clone()).zip(0..)).collect()
        };
        let State { places, due, .. } = &mut *self.state();
        for (nth, place) in places.iter_mut().enumerate() {
            let Some(&at) = known.get(&place.recipe) else {
                continue;
            };
            // The old tables go on changing, so each is looked at again.
            let from: &Place = &old.state().places[at];
            if from.is_written && (&from.recipe, from.order) == (&place.recipe, place.order) {
                let source = &old.maglev.words()[from.first_word..][..words(from.order)];
                self.write(place, source.iter().map(|word| word.load(Relaxed)));
                due.remove(&nth);
            }
        }
    }

    /// Gives each backend of the `nth` service a row, which no packet meets until it is
    /// [followed](Self::follow). `None` if it has too few.
    pub fn seat(&self, nth: usize, service: &Service) -> Option<Vec<u16>> {
        let place = &mut self.state().places[nth];
        let seated = HashMap::<_, _>::from_iter(place.rows.iter().map(|it| it.0).zip(0..));
        let known = service
            .backends
            .iter()
            .map(|it| seated.get(&it.address).copied());
        let known: Vec<Option<usize>> = known.collect();
        (known.iter().flatten()).for_each(|&row| place.rows[row].1 = None);
        let seat = |(backend, known): (&Backend, Option<usize>)| {
            if let Some(row) = known {
                return Some(row as u16);
            }
            let is_free = |it: &(_, Option<Instant>)| it.1.is_some_and(|it| it.elapsed() > GRACE);
            let spare = (place.rows.len() < place.room).then_some(place.rows.len());
            let row = spare.or_else(|| place.rows.iter().position(is_free))?;
            place
                .rows
                .resize(place.rows.len().max(row + 1), (backend.address, None));
            place.rows[row] = (backend.address, None);
            (self.backends).write(place.first_row + row, &raw(service, backend.address));
            Some(row as u16)
        };
        service.backends.iter().zip(known).map(seat).collect()
    }

    /// Has each service choose by its recipe. A backend gets no more flows once this returns, and
    /// one that is to get them has them as soon as its table is made.
    pub fn follow(self: &Arc<Self>, recipes: Vec<Recipe>) {
        let mut changed = Vec::new();
        for (nth, (place, recipe)) in self.state().places.iter_mut().zip(recipes).enumerate() {
            if *place.recipe != recipe {
                (place.recipe, place.is_written) = (recipe.into(), false);
                self.open(place);
                changed.push(nth);
            }
        }
        let is_few = changed.len() <= FEW_TABLES;
        if is_few {
            changed.iter().for_each(|&nth| self.make(nth));
        }
        let mut state = self.state();
        (changed.iter()).for_each(|&nth| self.close(&state.places[nth]));
        if !is_few {
            state.due.extend(changed);
        }
        if !state.due.is_empty() && !state.has_thread {
            let rows = Arc::downgrade(self);
            let make_all = move || while rows.upgrade().is_some_and(|it| it.make_next()) {};
            // If it does not start, the heirs stay until the next change.
            let thread = thread::Builder::new().name("maglev".into()).spawn(make_all);
            state.has_thread = thread.is_ok();
        }
    }

    fn open(&self, place: &Place) {
        (place.recipe.takers()).for_each(|(row, _)| self.set_heir(place, row, OPEN));
    }

    /// The heir is the same on every node: the next by address.
    fn close(&self, place: &Place) {
        let mut takers = Vec::from_iter(place.recipe.takers());
        takers.sort_unstable_by_key(|&(_, address)| address);
        let open = HashSet::<_>::from_iter(takers.iter().map(|&(row, _)| row));
        for (row, (address, _)) in place.rows.iter().enumerate() {
            if !open.contains(&row) {
                let next = takers.get(takers.partition_point(|it| it.1 < *address));
                let heir = next.or(takers.first()).map(|it| place.first_row + it.0 + 1);
                self.set_heir(place, row, heir.map_or(NOBODY, |it| it as u32));
            }
        }
    }

    fn set_heir(&self, place: &Place, row: usize, heir: u32) {
        let at = place.first_row + row;
        let port_be = self.backends.read::<balancer_backend>(at).port_be;
        // The two share the row's last word.
        let word = &self.backends.words()[(at + 1) * size_of::<balancer_backend>() / 8 - 1];
        word.store(bytemuck::cast([port_be, heir]), Release);
    }

    /// False if none was due.
    fn make_next(&self) -> bool {
        let mut state = self.state();
        let next = state.due.pop_first();
        state.has_thread &= next.is_some();
        drop(state);
        next.inspect(|&nth| self.make(nth)).is_some()
    }

    fn make(&self, nth: usize) {
        let (recipe, bits) = {
            let place = &self.state().places[nth];
            (place.recipe.clone(), 1 << place.order)
        };
        let pack = |slots: &[u16]| {
            let slots = slots.iter().rev();
            slots.fold(0, |word, &row| word << bits | u64::from(row))
        };
        let words = Vec::from_iter(recipe.table().chunks(64 / bits).map(pack));
        let place = &mut self.state().places[nth];
        if Arc::ptr_eq(&place.recipe, &recipe) {
            self.write(place, words.into_iter());
        }
    }

    /// Each slot is at all times the old choice or the new.
    fn write(&self, place: &mut Place, words: impl Iterator<Item = u64>) {
        let own = &self.maglev.words()[place.first_word..];
        (own.iter().zip(words)).for_each(|(own, word)| own.store(word, Release));
        place.is_written = true;
        let (listed, now) = (HashSet::<_>::from_iter(place.recipe.rows()), Instant::now());
        for (row, (_, unused_since)) in place.rows.iter_mut().enumerate() {
            *unused_since = unused_since
                .or(Some(now))
                .filter(|_| !listed.contains(&row));
        }
    }
}
