/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A trie is one array of slots. The first two cells of slot 0 are the roots for IPv4 and IPv6, so
 * a slot of zeroes is an empty trie.
 *
 * The low bits of a cell say how many bits of the address it consumes. If none, the rest of the
 * cell is a value. Otherwise the rest names a slot, which is
 *   - the start of a branch: one cell for each value of those bits; or
 *   - a guard, if TP_TRIE_GUARD is set: one cell if the bits are as it says, and one if not.
 */
#pragma once

#include "types.h"

#define TP_TRIE_WIDTH_BITS 6
#define TP_TRIE_GUARD (1 << TP_TRIE_WIDTH_BITS)
#define TP_TRIE_SLOT_SHIFT (TP_TRIE_WIDTH_BITS + 1)

/* Only the last step of a walk consumes fewer bits. */
#define TP_TRIE_MIN_WIDTH 4
#define TP_TRIE_MAX_STEPS (128 / TP_TRIE_MIN_WIDTH)

struct tp_trie_guard {
	u64 bits;
	u32 inside;
	u32 outside;
};

struct tp_trie_slot {
	union {
		u32 cell[4];
		struct tp_trie_guard guard;
	};
};
