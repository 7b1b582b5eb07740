/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * The rules that commands add, which change in place. Each is chained into a hash table under the
 * bits that its shape selects, and a packet looks once for each shape in use.
 *
 * There is one writer, and readers never wait. A rule is whole before a store links it, keeps its
 * `next` when it is unlinked, and is not reused while a packet may be at it. Shapes only say where
 * to look: a rule is tested in full, so a shape that changes under a reader misleads nobody.
 */
#pragma once

#include "firewall_added_layout.h"

TP_ARRAY(fw_added_head, struct fw_added_head);
TP_ARRAY(fw_added_index, u64);
TP_ARRAY(fw_added_rules, struct fw_added_rule);

enum {
	FW_ADDED_SILENT,
	FW_ADDED_ALLOWS,
	FW_ADDED_DROPS,
};

tp_inline bool fw_added_matches(const struct fw_added_rule *rule, const struct tp_flow *flow,
				u64 lanes, u64 ipv6)
{
	const struct fw_ranges *ranges = &rule->ranges[ipv6];

	return !(((flow->src.word[0] ^ rule->value[0]) & rule->mask[0]) |
		 ((flow->src.word[1] ^ rule->value[1]) & rule->mask[1]) |
		 ((flow->dst.word[0] ^ rule->value[2]) & rule->mask[2]) |
		 ((flow->dst.word[1] ^ rule->value[3]) & rule->mask[3]) |
		 (((lanes - ranges->low) | (ranges->high - lanes)) & FW_BORROWS));
}

/* The rule that a link leads to, or 0 if no key with this hash can come from there on. */
tp_inline u32 fw_added_follow(u64 link, u64 hash)
{
	u64 filter = link >> FW_ADDED_FILTER_SHIFT;

	return link & -(filter >> hash % 32 & filter >> hash / 32 % 32 & 1);
}

/*
 * Takes the best rule so far, below it the low bits of the key's hash, and in the lower half the
 * first of a chain. Gives the best of them all.
 */
tp_inline int fw_added_walk_body(struct tp_ctx *ctx, u64 request)
{
	const struct tp_flow *flow = tp_flow(ctx);
	u32 best = request >> (32 + FW_ADDED_TAG_BITS), next = request;
	const struct fw_added_rule *rule = fw_added_rules_at(ctx, best);
	u64 order, ipv6 = flow->family / 2 % 2, now = tp_now_ns(ctx);
	struct fw_key key;

	if (!rule)
		return 0;
	order = rule->order;
	fw_make_key(&key, flow, ipv6);
#pragma nounroll
	for (u32 i = 0; i < FW_ADDED_CHAIN && next; i++) {
		rule = fw_added_rules_at(ctx, next);
		if (!rule)
			break;
		if (fw_added_matches(rule, flow, key.word[FW_LANES_WORD], ipv6) &&
		    rule->order < order && now < tp_load(&rule->expiry_ns)) {
			order = rule->order;
			best = next;
		}
		next = fw_added_follow(tp_load(&rule->next), request >> 32);
	}
	return best;
}
TP_COLD(fw_added_walk, fw_added_walk_body);

tp_inline u64 fw_added_hash(const struct tp_seed *seed, const struct tp_flow *flow,
			    const struct tp_flow *mask)
{
	struct tp_flow key = {
		{ { flow->src.word[0] & mask->src.word[0],
		    flow->src.word[1] & mask->src.word[1] } },
		{ { flow->dst.word[0] & mask->dst.word[0],
		    flow->dst.word[1] & mask->dst.word[1] } },
		{ flow->word & mask->word },
	};

	return tp_hash_flow(seed, &key);
}

tp_inline u64 *fw_added_bucket(struct tp_ctx *ctx, u64 hash)
{
	return fw_added_index_at(ctx, tp_hash_range(hash, FW_ADDED_BUCKETS));
}

tp_inline int fw_added_search_body(struct tp_ctx *ctx, u64 unused)
{
	struct fw_added_head *head = fw_added_head_at(ctx, 0);
	const struct tp_flow *flow = tp_flow(ctx);
	struct fw_added_rule *rule;
	u32 best = 0;

	if (!head || !flow->family)
		return FW_ADDED_SILENT;
#pragma nounroll
	for (u32 i = 0; i < FW_ADDED_SHAPES && i < tp_load(&head->shape_count); i++) {
		const struct fw_added_shape *shape = &head->shapes[i];
		u64 hash, *bucket, first;

		if (!(tp_load(&shape->families) >> flow->family % 8 & 1))
			continue;
		hash = fw_added_hash(&head->seed, flow, &shape->mask);
		bucket = fw_added_bucket(ctx, hash);
		first = bucket ? fw_added_follow(tp_load(bucket), hash) : 0;
		hash = best << FW_ADDED_TAG_BITS | hash % (1 << FW_ADDED_TAG_BITS);
		if (first)
			best = fw_added_walk(ctx, hash << 32 | first);
	}
	rule = best ? fw_added_rules_at(ctx, best) : NULL;
	if (!rule)
		return FW_ADDED_SILENT;
	/* What a prefilter allows is counted by the firewall behind it. */
	if (tp_unlikely(head->witness))
		head->witness = FW_ADDED_TRIAL | best;
	else if (rule->order & FW_DROPS || !tp_settings(ctx)->is_prefilter)
		tp_add(&rule->hits, 1);
	return rule->order & FW_DROPS ? FW_ADDED_DROPS : FW_ADDED_ALLOWS;
}
TP_COLD(fw_added_search, fw_added_search_body);

tp_inline bool fw_has_added(struct tp_ctx *ctx)
{
	const struct fw_added_head *head = fw_added_head_at(ctx, 0);

	return head && tp_load(&head->shape_count);
}

tp_inline bool fw_has_many_added(struct tp_ctx *ctx)
{
	const struct fw_added_head *head = fw_added_head_at(ctx, 0);

	return head && tp_unlikely(tp_load(&head->rule_count) >= FW_ADDED_MANY);
}

/* Fetches the buckets in the first round, and their first rules in the second. */
tp_inline int fw_added_ahead_body(struct tp_ctx *ctx, u64 round)
{
	const struct fw_added_head *head = fw_added_head_at(ctx, 0);
	const struct tp_flow *flow = tp_flow(ctx);

	for (u32 i = 0;
	     TP_PREFETCHES && head && i < FW_ADDED_SHAPES && i < tp_load(&head->shape_count); i++) {
		const struct fw_added_rule *rule;
		u64 hash, *bucket;

		if (!(tp_load(&head->shapes[i].families) >> flow->family % 8 & 1))
			continue;
		hash = fw_added_hash(&head->seed, flow, &head->shapes[i].mask);
		bucket = fw_added_bucket(ctx, hash);
		if (!round || !bucket) {
			tp_prefetch(bucket);
			continue;
		}
		rule = fw_added_rules_at(ctx, fw_added_follow(tp_load(bucket), hash));
		if (rule) {
			tp_prefetch(rule);
			tp_prefetch(&rule->hits);
		}
	}
	return 0;
}
TP_COLD(fw_added_ahead, fw_added_ahead_body);

/* True if they decide the packet, and `verdict` is then set. */
tp_inline bool fw_added_decide(struct tp_ctx *ctx, enum tp_verdict *verdict)
{
	if (tp_likely(!fw_has_added(ctx)))
		return false;
	switch (fw_added_search(ctx, 0)) {
	case FW_ADDED_DROPS:
		*verdict = tp_drop(ctx, FW_BY_RULE);
		return true;
	case FW_ADDED_ALLOWS:
		if (tp_settings(ctx)->tracking == FW_OPENS)
			fw_track(ctx, false);
		*verdict = TP_NEXT;
		return true;
	default:
		return false;
	}
}
