/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Whether one of the host's IPsec policies protects a flow: RFC 4301 4.4.1. */
#pragma once

#include <twinpath/trie.h>

#include "ipsec_layout.h"

TP_ARRAY(ipsec_sources, struct tp_trie_slot);
TP_ARRAY(ipsec_destinations, struct tp_trie_slot);
TP_ARRAY(ipsec_candidates, struct ipsec_candidate);
TP_ARRAY(ipsec_policies, struct ipsec_policy);
TP_ARRAY(ipsec_recent, struct ipsec_recent);

/* The flow to ask about, at the start of the scratch. */
tp_inline struct tp_flow *ipsec_flow(struct tp_ctx *ctx)
{
	return (struct tp_flow *)ctx->packet->scratch;
}

tp_inline bool ipsec_is_in(const struct tp_addr *address, const struct tp_addr *network,
			   const struct tp_addr *mask)
{
	return !(((address->word[0] ^ network->word[0]) & mask->word[0]) |
		 ((address->word[1] ^ network->word[1]) & mask->word[1]));
}

/* Where a selector has ports and the packet shows none, the answer is the one that leaks nothing. */
tp_inline bool ipsec_selects(const struct ipsec_policy *policy, const struct tp_flow *flow,
			     const struct tp_addr *near)
{
	if (!ipsec_is_in(near, &policy->near, &policy->near_mask) ||
	    (policy->protocol && policy->protocol != flow->protocol))
		return false;
	if (!flow->known || flow->protocol == tp_icmp_protocol(flow->family))
		return !policy->ports_mask || policy->protects;
	return !(((u32)flow->word ^ policy->ports_be) & policy->ports_mask);
}

enum ipsec_step {
	IPSEC_CLEAR,
	IPSEC_PROTECTED,
	IPSEC_TRY_NEXT,
};

/* `which` is a candidate's place, below the direction. */
tp_inline int ipsec_try_body(struct tp_ctx *ctx, u64 which)
{
	const struct ipsec_candidate *candidate = ipsec_candidates_at(ctx, which);
	const struct ipsec_policy *policy =
		candidate ? ipsec_policies_at(ctx, candidate->policy) : NULL;
	const struct tp_flow *flow = ipsec_flow(ctx);
	u32 direction = which >> 32;

	if (!policy)
		return IPSEC_PROTECTED;
	if (policy->direction & direction &&
	    ipsec_selects(policy, flow, direction == IPSEC_OUT ? &flow->src : &flow->dst))
		return policy->protects ? IPSEC_PROTECTED : IPSEC_CLEAR;
	return candidate->is_last ? IPSEC_CLEAR : IPSEC_TRY_NEXT;
}
TP_COLD(ipsec_try, ipsec_try_body);

/* `which` names a peer's first candidate. */
tp_inline int ipsec_try_all_body(struct tp_ctx *ctx, u64 which)
{
#pragma nounroll
	for (u64 i = 0; i < IPSEC_MAX_CANDIDATES; i++) {
		int step = ipsec_try(ctx, which + i);

		if (step != IPSEC_TRY_NEXT)
			return step;
	}
	return IPSEC_PROTECTED;
}
TP_COLD(ipsec_try_all, ipsec_try_all_body);

tp_inline int ipsec_search_body(struct tp_ctx *ctx, u64 direction)
{
	const struct tp_flow *flow = ipsec_flow(ctx);
	u32 first = direction == IPSEC_OUT
			    ? tp_trie_lookup(ctx, ipsec_destinations_at, &flow->dst, flow->family)
			    : tp_trie_lookup(ctx, ipsec_sources_at, &flow->src, flow->family);

	return first ? ipsec_try_all(ctx, direction << 32 | (first - 1)) : IPSEC_CLEAR;
}
TP_COLD(ipsec_search, ipsec_search_body);

/* `which` is a place, below the direction. */
tp_inline int ipsec_try_recent_body(struct tp_ctx *ctx, u64 which)
{
	struct ipsec_recent *recent = ipsec_recent_at(ctx, which);
	u64 family = recent ? tp_load_ordered(&recent->family) : 0;
	const struct tp_flow *flow = ipsec_flow(ctx);
	bool is_out = which >> 32 == IPSEC_OUT;

	if (!family)
		return IPSEC_CLEAR;
	if (family == flow->family && recent->policy.direction & which >> 32 &&
	    ipsec_is_in(is_out ? &flow->dst : &flow->src, &recent->far, &recent->far_mask) &&
	    ipsec_selects(&recent->policy, flow, is_out ? &flow->src : &flow->dst))
		return IPSEC_PROTECTED;
	return IPSEC_TRY_NEXT;
}
TP_COLD(ipsec_try_recent, ipsec_try_recent_body);

tp_inline int ipsec_search_recent_body(struct tp_ctx *ctx, u64 direction)
{
#pragma nounroll
	for (u64 i = 0; i < IPSEC_MAX_RECENT; i++) {
		int step = ipsec_try_recent(ctx, direction << 32 | i);

		if (step != IPSEC_TRY_NEXT)
			return step;
	}
	return IPSEC_PROTECTED;
}
TP_COLD(ipsec_search_recent, ipsec_search_recent_body);

tp_inline bool ipsec_protects(struct tp_ctx *ctx, enum ipsec_direction direction)
{
	struct ipsec_recent *first = ipsec_recent_at(ctx, 0);

	return (first && tp_load(&first->family) &&
		ipsec_search_recent(ctx, direction) != IPSEC_CLEAR) ||
	       ipsec_search(ctx, direction) != IPSEC_CLEAR;
}
