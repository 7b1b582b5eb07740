/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Longest-prefix match, in a trie that src/trie/ has built:
 *
 *	TP_ARRAY(routes, struct tp_trie_slot);
 *	u32 value = tp_trie_lookup(ctx, routes_at, &flow->dst, flow->family);
 *
 * A walk can also be taken in parts, so that the user engine fetches each slot ahead of its use.
 */
#pragma once

#include "function.h"
#include "trie_layout.h"

typedef struct tp_trie_slot *tp_trie(struct tp_ctx *ctx, u32 index);

struct tp_trie_walk {
	/* What is left of the address, from the top bit down. */
	u64 high;
	u64 low;
	u32 cell;
};

tp_inline struct tp_trie_walk tp_trie_start(struct tp_ctx *ctx, tp_trie *trie,
					    const struct tp_addr *address, u8 family)
{
	const struct tp_trie_slot *roots = trie(ctx, 0);

	return (struct tp_trie_walk){
		.high = __builtin_bswap64(address->word[0]),
		.low = __builtin_bswap64(address->word[1]),
		/* Of 4 and 6, only 6 has this bit. */
		.cell = roots ? roots->cell[family >> 1 & 1] : 0,
	};
}

/* The bits that the next step consumes, or 0 at the end of the walk. */
tp_inline u32 tp_trie_width(const struct tp_trie_walk *walk)
{
	return walk->cell % TP_TRIE_GUARD;
}

/* Only at the end of the walk. */
tp_inline u32 tp_trie_value(const struct tp_trie_walk *walk)
{
	return walk->cell >> TP_TRIE_WIDTH_BITS;
}

/* This and tp_trie_step() are only for a walk that has not ended. */
tp_inline const struct tp_trie_slot *tp_trie_next(struct tp_ctx *ctx, tp_trie *trie,
						  const struct tp_trie_walk *walk)
{
	u32 bits = walk->high >> (64 - tp_trie_width(walk));
	u32 in_branch = (walk->cell >> TP_TRIE_WIDTH_BITS & 1) - 1;

	return trie(ctx, (walk->cell >> TP_TRIE_SLOT_SHIFT) + (bits / 4 & in_branch));
}

tp_inline void tp_trie_step(struct tp_ctx *ctx, tp_trie *trie, struct tp_trie_walk *walk)
{
	u32 width = tp_trie_width(walk), first = walk->cell >> TP_TRIE_SLOT_SHIFT;
	u64 bits = walk->high >> (64 - width);
	const struct tp_trie_slot *slot;

	if (walk->cell & TP_TRIE_GUARD) {
		slot = trie(ctx, first);
		if (tp_unlikely(!slot))
			walk->cell = 0;
		else
			walk->cell =
				bits == slot->guard.bits ? slot->guard.inside : slot->guard.outside;
	} else {
		slot = trie(ctx, first + bits / 4);
		walk->cell = tp_likely(slot) ? slot->cell[bits % 4] : 0;
	}
	walk->high = walk->high << width | walk->low >> (64 - width);
	walk->low <<= width;
}

/* The value of the longest prefix, or 0. */
tp_inline u32 tp_trie_finish(struct tp_ctx *ctx, tp_trie *trie, struct tp_trie_walk walk)
{
#pragma nounroll
	for (u64 i = 0; i < TP_TRIE_MAX_STEPS && tp_trie_width(&walk); i++) {
		/* Keeps it 64 bits wide. Linux 6.1 loses track of a narrower one on the stack. */
		tp_opaque(i);
		tp_trie_step(ctx, trie, &walk);
	}
	return tp_trie_value(&walk);
}

tp_inline u32 tp_trie_lookup(struct tp_ctx *ctx, tp_trie *trie, const struct tp_addr *address,
			     u8 family)
{
	return tp_trie_finish(ctx, trie, tp_trie_start(ctx, trie, address, family));
}
