/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Rules that name only a source prefix, or only a destination prefix. */
#pragma once

#include "firewall_lines.h"

TP_ARRAY(fw_sources, struct tp_trie_slot);
TP_ARRAY(fw_destinations, struct tp_trie_slot);

struct fw_list {
	tp_trie *trie;
	const struct tp_addr *address;
	struct tp_trie_walk *walk;
	const struct fw_direct *direct;
	const struct fw_hashed *hashed;
	u32 best;
};

tp_inline struct fw_list fw_list(struct tp_ctx *ctx, bool of_destinations)
{
	const struct fw_settings *settings = tp_settings(ctx);
	struct tp_trie_walk *walk = tp_scratch(ctx)->walk;

	if (of_destinations)
		return (struct fw_list){
			fw_destinations_at,   &tp_flow(ctx)->dst,   &walk[1],
			&settings->direct[1], &settings->hashed[1], settings->best_destination
		};
	return (struct fw_list){
		fw_sources_at,	      &tp_flow(ctx)->src,   &walk[0],
		&settings->direct[0], &settings->hashed[0], settings->best_source
	};
}

tp_inline bool fw_list_is_direct(struct tp_ctx *ctx, struct fw_list list)
{
	return list.direct->bits && tp_flow(ctx)->family == 4;
}

tp_inline struct tp_trie_walk fw_list_start(struct tp_ctx *ctx, struct fw_list list)
{
	return tp_trie_start(ctx, list.trie, list.address, tp_flow(ctx)->family);
}

/* The walk's next slot, or at its end the line or the counter. */
tp_inline void fw_list_prefetch(struct tp_ctx *ctx, struct fw_list list)
{
	u32 value = tp_trie_value(list.walk);

	if (tp_trie_width(list.walk))
		tp_prefetch(tp_trie_next(ctx, list.trie, list.walk));
	else if (fw_is_line(value))
		fw_prefetch_line(ctx, value >> FW_RANK_SHIFT);
	else
		tp_prefetch(fw_counter(ctx, value));
}

tp_inline u32 fw_list_hashed_line(struct tp_ctx *ctx, struct fw_list list)
{
	return tp_flow(ctx)->family == 6 ? fw_hashed_line(ctx, list.hashed, list.address) : 0;
}

tp_inline void fw_list_find(struct tp_ctx *ctx, struct fw_list list)
{
	u32 pair;

	if (list.best == FW_NO_MATCH)
		return;
	if (fw_list_is_direct(ctx, list)) {
		list.walk->cell = 0;
		tp_prefetch(fw_lines_at(ctx, fw_direct_line(list.direct, list.address)));
		return;
	}
	pair = fw_list_hashed_line(ctx, list);
	if (pair) {
		list.walk->cell = 0;
		fw_prefetch_line(ctx, pair);
		return;
	}
	*list.walk = fw_list_start(ctx, list);
	fw_list_prefetch(ctx, list);
}

/* Once the line that fw_list_find() has fetched is there: whether the trie must be walked after all. */
tp_inline bool fw_list_needs_walk(struct tp_ctx *ctx, struct fw_list list)
{
	const struct fw_line *line;
	u32 last;

	if (!fw_list_is_direct(ctx, list)) {
		u32 pair = fw_list_hashed_line(ctx, list);

		return pair && !fw_search_line(ctx, pair, list.address, true, 0);
	}
	line = fw_lines_at(ctx, fw_direct_line(list.direct, list.address));
	last = line ? line->entry[FW_LINE_PREFIXES - 1].rule : 0;
	tp_prefetch(fw_counter(ctx, last % FW_AROUND * (last / FW_AROUND % 2)));
	return tp_unlikely(last % FW_AROUND == FW_CROWDED);
}

tp_inline void fw_list_ahead(struct tp_ctx *ctx, struct fw_list list, u32 round)
{
	if (list.best == FW_NO_MATCH)
		return;
	if (tp_trie_width(list.walk))
		tp_trie_step(ctx, list.trie, list.walk);
	else if (!round && tp_settings(ctx)->has_lines && fw_list_needs_walk(ctx, list))
		*list.walk = fw_list_start(ctx, list);
	else
		return;
	fw_list_prefetch(ctx, list);
}

tp_inline u32 fw_walk_list(struct tp_ctx *ctx, struct fw_list list)
{
	return tp_trie_finish(ctx, list.trie,
			      TP_PREFETCHES ? *list.walk : fw_list_start(ctx, list));
}

tp_inline u32 fw_walk_to_line(struct tp_ctx *ctx, struct fw_list list, u32 best)
{
	u32 number = fw_list_hashed_line(ctx, list);
	u32 value = number ? fw_search_line(ctx, number, list.address, true, best) : 0;

	/* Whatever else holds the address is shorter. */
	if (value)
		return value;
	value = fw_walk_list(ctx, list);
	number = value >> FW_RANK_SHIFT;
	if (!fw_is_line(value))
		return value;
	return tp_flow(ctx)->family == 4 ? fw_search_line(ctx, number, list.address, false, best)
					 : fw_search_line(ctx, number, list.address, true, best);
}

/* The request is `best`, and above it a bit for the destinations. */
tp_inline int fw_walk_to_line_body(struct tp_ctx *ctx, u64 request)
{
	return request >> 32 ? fw_walk_to_line(ctx, fw_list(ctx, true), request)
			     : fw_walk_to_line(ctx, fw_list(ctx, false), request);
}
TP_COLD(fw_walk_apart, fw_walk_to_line_body);

/* The lower of `best` and what the list gives. */
tp_inline u32 fw_search_list(struct tp_ctx *ctx, bool of_destinations, u32 best)
{
	struct fw_list list = fw_list(ctx, of_destinations);
	u32 verdict = FW_CROWDED;

	if (list.best >= best)
		return best;
	if (!tp_settings(ctx)->has_lines) {
		verdict = fw_walk_list(ctx, list);
	} else {
		if (fw_list_is_direct(ctx, list))
			verdict = fw_search_line(ctx, fw_direct_line(list.direct, list.address),
						 list.address, false, best);
		if (verdict == FW_CROWDED)
			verdict = fw_walk_apart(ctx, (u64)of_destinations << 32 | best);
	}
	return verdict && verdict < best ? verdict : best;
}
