/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * What the trees gave for recent IPv4 flows. Trees never change, so no entry goes stale, and each
 * CPU slot has a cache of its own, so none is read half written.
 */
#pragma once

TP_ARRAY(fw_cache, struct fw_cache_set);
TP_ARRAY(fw_cache_loads, struct fw_cache_load);

/* The ports and a protocol below 32. The verdict is above them. */
#define FW_CACHE_KEY_BITS 37
#define FW_CACHE_KEY ((1ull << FW_CACHE_KEY_BITS) - 1)

/* The flow's set, or NULL if the trees are to be searched without it. */
tp_inline struct fw_cache_set *fw_cache_set_of(struct tp_ctx *ctx, struct fw_cache_load *load)
{
	const struct fw_settings *settings = tp_settings(ctx);
	const struct tp_flow *flow = tp_flow(ctx);

	if ((flow->word & ~FW_CACHE_KEY) != tp_flow_word(0, 0, 4, 0, true))
		return NULL;
	if (tp_unlikely(load->misses >= FW_CACHE_PATIENCE)) {
		load->misses = (load->misses + 1) % FW_CACHE_CYCLE;
		return NULL;
	}
	return fw_cache_at(ctx, tp_lane(ctx) * settings->cache_sets +
					tp_hash_range(tp_hash_ipv4(&settings->seed, flow),
						      settings->cache_sets));
}

tp_inline struct fw_cached fw_cache_key(const struct tp_flow *flow)
{
	return (struct fw_cached){ flow->src.word[0] | flow->dst.word[0] << 32,
				   flow->word & FW_CACHE_KEY };
}

tp_inline bool fw_cached_is(const struct fw_cached *entry, struct fw_cached key)
{
	return !((entry->addresses ^ key.addresses) | ((entry->rest & FW_CACHE_KEY) ^ key.rest));
}

/* As fw_search_trees(). */
tp_inline u32 fw_search_trees_cached(struct tp_ctx *ctx, u32 best)
{
	struct fw_cache_load *load =
		tp_settings(ctx)->cache_sets ? fw_cache_loads_at(ctx, tp_lane(ctx)) : NULL;
	struct fw_cache_set *set = load ? fw_cache_set_of(ctx, load) : NULL;
	struct fw_cached key = fw_cache_key(tp_flow(ctx));
	const struct fw_cached *entry;
	u32 verdict;

	if (!set)
		return fw_search_trees(ctx, best);
	entry = &set->way[0];
	if (tp_likely(fw_cached_is(entry, key)) || fw_cached_is(++entry, key)) {
		if (load->misses >= FW_CACHE_HIT_WORTH)
			load->misses -= FW_CACHE_HIT_WORTH;
		/* The sign makes FW_NO_MATCH whole again. */
		verdict = (long long)entry->rest >> FW_CACHE_KEY_BITS;
	} else {
		verdict = fw_search_trees(ctx, FW_NO_MATCH);
		load->misses++;
		key = fw_cache_key(tp_flow(ctx));
		key.rest |= (u64)verdict << FW_CACHE_KEY_BITS;
		set->way[1] = set->way[0];
		set->way[0] = key;
	}
	return verdict < best ? verdict : best;
}
