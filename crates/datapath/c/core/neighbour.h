/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Finds a next hop's MAC address in the mirror of Linux's neighbours. */
#pragma once

#include "egress_state.h"

/* From an address as the destination, and an ifindex in place of the ports, to a MAC address. */
TP_TABLE(neighbours, 1, tp_plain_key);
/* By an address's last bytes: the record that a search has last found for it. That may be any. */
TP_ARRAY(neighbour_hints, u64);

#define NEIGHBOUR_IN_USE (TP_ASSURED | EGRESS_NEIGHBOUR_USED)

/* Where a search leaves its result. */
tp_inline struct tp_mac *neighbours_mac(struct tp_ctx *ctx)
{
	return (struct tp_mac *)&tp_scratch(ctx)->neighbour.record.word[TP_PLAIN_VALUE];
}

/* The hosts of a subnet never share one. */
tp_inline u64 *neighbour_hint(struct tp_ctx *ctx, const struct tp_flow *key)
{
	u32 last = key->family == 4 ? key->dst.word[0] : key->dst.word[1] >> 32;

	return neighbour_hints_at(
		ctx, (tp_be32(last) + ((u32)key->word * 2 + (key->family == 6)) * 0x9e37) %
			     EGRESS_NEIGHBOUR_HINTS);
}

/* This hashes nothing, and copies no record. */
tp_inline bool neighbour_is_as_hinted(struct tp_ctx *ctx, const struct tp_flow *key)
{
	const u64 *hint = neighbour_hint(ctx, key);
	struct tp_record *record = hint ? neighbours_records_at(ctx, tp_load(hint)) : NULL;
	u64 control, differences;

	if (tp_unlikely(!record))
		return false;
	control = tp_load_ordered(&record->control);
	differences = (tp_load(&record->word[2]) ^ key->dst.word[0]) |
		      (tp_load(&record->word[3]) ^ key->dst.word[1]) |
		      (tp_load(&record->word[4]) ^ key->word) |
		      ((control % TP_GENERATION) ^ tp_control(0, NEIGHBOUR_IN_USE, TP_FOREVER));
	tp_scratch(ctx)->neighbour.record.word[TP_PLAIN_VALUE] =
		tp_load(&record->word[TP_PLAIN_VALUE]);
	return !differences && tp_load_ordered(&record->control) == control;
}

/* Gives 1 if the table has the scratch's key. */
tp_inline int neighbour_search_body(struct tp_ctx *ctx, u64 unused)
{
	struct scratch *s = tp_scratch(ctx);
	u64 *hint;

	tp_table_place(ctx, &neighbours, &s->key, &s->place);
	if (!tp_table_get(ctx, &neighbours, &s->key, &s->place, 0, &s->neighbour))
		return false;
	/* Linux does not see this traffic, so the control code tells it whom to keep asking. */
	tp_table_touch(ctx, &neighbours, &s->neighbour, NEIGHBOUR_IN_USE, TP_FOREVER);
	hint = neighbour_hint(ctx, &s->key);
	if (hint)
		tp_store(hint, s->neighbour.index);
	return true;
}
TP_COLD(neighbour_search, neighbour_search_body);

tp_inline bool find_neighbour(struct tp_ctx *ctx, const struct egress_hop *hop,
			      const struct tp_addr *towards)
{
	u8 family = hop->gateway_family ?: tp_flow(ctx)->family;
	struct tp_flow key = { .dst = hop->gateway_family ? hop->gateway : *towards,
			       .word = tp_flow_word(hop->ifindex, 0, family, 0, false) };

	if (tp_likely(neighbour_is_as_hinted(ctx, &key)))
		return true;
	tp_scratch(ctx)->key = key;
	return neighbour_search(ctx, 0) == true;
}
