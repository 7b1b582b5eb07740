/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Makes the headers true again after a function that is not built in. It may have changed any byte
 * in any way, and does not say so.
 */
#pragma once

#include "account.h"
#include "ingress.h"

#define TP_FRAGMENT_FLAGS (TP_FIRST_FRAGMENT | TP_LATER_FRAGMENT)
/* The flags that describe the bytes and the offsets, and so do not outlive a change. */
#define TP_PARSED_FLAGS                                                                           \
	(TP_FRAGMENT_FLAGS | TP_OPTIONS | TP_PARTIAL_CHECKSUM | TP_IP_IN_IP | TP_INNER_FRAGMENT | \
	 TP_INNER_REWRITTEN)
/* Those that say something of its addresses. */
#define TP_ADDRESS_FLAGS (TP_WRAPPED | TP_TRACKED | TP_REPLY | TP_UNSERVED)

/* The function is done with the scratch. */
struct tp_reparse_scratch {
	struct tp_insert fragment;
	struct tp_headers before;
};

_Static_assert(sizeof(struct tp_reparse_scratch) <= TP_SCRATCH_BYTES, "");

tp_inline struct tp_headers *tp_headers_before(struct tp_ctx *ctx)
{
	return &((struct tp_reparse_scratch *)ctx->packet->scratch)->before;
}

tp_inline bool tp_same_addresses(const struct tp_flow *a, const struct tp_flow *b)
{
	return tp_addr_equal(&a->src, &b->src) && tp_addr_equal(&a->dst, &b->dst);
}

/* The short cut: it is a usual frame, and the one that the headers describe. */
tp_inline bool tp_is_still_fast(struct tp_ctx *ctx, u32 length)
{
	const struct tp_fast_ipv4 *frame = tp_data(ctx, 0, sizeof(*frame));
	const struct tp_headers *headers = tp_headers(ctx);
	const u32 l3 = sizeof(struct tp_eth);
	struct tp_flow flow;
	u32 end, l4 = l3;

	if (!frame)
		return false;
	if (frame->eth.type_be == tp_be16(TP_ETH_IPV4)) {
		l4 += sizeof(struct tp_ipv4);
		end = tp_fast_ipv4(ctx, &flow, (const void *)frame->ip, l3, length);
	} else if (frame->eth.type_be == tp_be16(TP_ETH_IPV6)) {
		const void *ip = tp_data(ctx, l3, sizeof(struct tp_ipv6) + sizeof(struct tp_udp));

		l4 += sizeof(struct tp_ipv6);
		end = ip ? tp_fast_ipv6(ctx, &flow, ip, l3, length) : 0;
	} else {
		return false;
	}
	return end && end == headers->end && headers->l3 == l3 && headers->l4 == l4 &&
	       !(headers->flags & TP_FRAGMENT_FLAGS) && flow.word == headers->flow.word &&
	       tp_same_addresses(&flow, &headers->flow);
}

/* Whether the parser has found what `before` describes, which may know more than it can. */
tp_inline bool tp_is_unchanged(const struct tp_headers *now, const struct tp_headers *before)
{
	if (!now->flow.family || now->flow.family != before->flow.family || now->l3 != before->l3 ||
	    now->end != before->end || !tp_same_addresses(&now->flow, &before->flow) ||
	    (now->flags ^ before->flags) & TP_FRAGMENT_FLAGS)
		return false;
	return now->flow.word == before->flow.word &&
	       (now->l4 == before->l4 || before->flags & TP_IP_IN_IP);
}

/* What is left of the earlier functions' decisions, for a packet that has changed. */
tp_inline u32 tp_lasting_flags(const struct tp_headers *now, const struct tp_headers *before)
{
	const struct tp_flow *flow = &now->flow;
	u32 flags = before->flags & ~TP_PARSED_FLAGS;

	if (!flow->family)
		return flags & ~(TP_REWRITTEN | TP_ROUTE | TP_VIA | TP_ADDRESS_FLAGS);
	if (!tp_same_addresses(flow, &before->flow))
		flags &= ~TP_ADDRESS_FLAGS;
	/* Its gateway would be of the other IP version. */
	if (flow->family != before->flow.family)
		flags &= ~TP_VIA;
	if (now->flags & TP_OPTIONS || !tp_is_routable(&flow->src, flow->family) ||
	    !tp_is_routable(&flow->dst, flow->family))
		flags &= ~TP_ROUTE;
	/* It has been wrapped or unwrapped, and `arrived` is of another packet. */
	if (flags & TP_REWRITTEN &&
	    (flow->family != before->flow.family || flow->protocol != before->flow.protocol ||
	     (now->end - now->l3 != before->end - before->l3 &&
	      !tp_same_addresses(flow, &before->flow))))
		flags = (flags | TP_TUNNELLED) & ~TP_QUOTE_REWRITTEN;
	return flags;
}

/* After the parser, which gave `fault`. Gives the fault that the function is to blame for. */
tp_inline int tp_follow_change_body(struct tp_ctx *ctx, u64 fault)
{
	const struct tp_headers *before = tp_headers_before(ctx);
	struct tp_headers *now = tp_headers(ctx);

	/* A capture may lack the checksum, and a translation has then mended a zero. */
	if (fault == TP_BAD_CHECKSUM && tp_stage(ctx)->flags & TP_STAGE_REPLAY &&
	    before->flags & TP_REWRITTEN && tp_same_addresses(&now->flow, &before->flow)) {
		*now = *before;
		return TP_SOUND;
	}
	if (fault) {
		now->flow.word = 0;
		now->flags = 0;
		return fault;
	}
	if (now->flags & TP_LATER_FRAGMENT) {
		tp_follow_fragment(ctx, true);
		/* It keeps its ports, unless its first has been changed too. */
		if (!now->flow.known && before->flags & TP_LATER_FRAGMENT &&
		    now->flow.family == before->flow.family &&
		    now->fragment_id == before->fragment_id)
			now->flow.word = before->flow.word;
		tp_barrier();
	}
	if (tp_is_unchanged(now, before)) {
		*now = *before;
		return TP_SOUND;
	}
	if (now->flags & TP_FIRST_FRAGMENT)
		tp_follow_fragment(ctx, true);
	tp_barrier();
	now->flags |= tp_lasting_flags(now, before);
	if (now->flow.family && tp_stage(ctx)->flags & (TP_STAGE_VETH | TP_STAGE_GENERIC))
		tp_spot_partial_checksum(ctx);
	/* No NIC will find it inside a tunnel. */
	if (now->flags & TP_TUNNELLED)
		tp_finish_checksum(ctx);
	return TP_SOUND;
}
TP_COLD(tp_follow_change, tp_follow_change_body);

/*
 * Gives the last word on a frame of `length` bytes, to which a function gave `verdict`. One that is
 * malformed now goes no further along the chain, but may be sent back as it is.
 */
tp_inline enum tp_verdict tp_reparse(struct tp_ctx *ctx, u32 length, enum tp_verdict verdict)
{
	u32 fault;

	/* Egress has nothing else to do with a frame that is sent back. */
	if (verdict != TP_NEXT &&
	    (verdict != TP_BOUNCE || !(tp_headers(ctx)->flags & TP_PARTIAL_CHECKSUM)))
		return verdict;
	if (tp_likely(tp_is_still_fast(ctx, length)))
		return verdict;
	tp_barrier();
	*tp_headers_before(ctx) = *tp_headers(ctx);
	fault = tp_follow_change(ctx, tp_parse_frame(ctx, length | TP_PARSE_NO_FRAGMENTS));
	if (!fault || verdict == TP_BOUNCE)
		return verdict;
	tp_account_fault(tp_totals(ctx->cpu_slot, ctx->packet), fault);
	return TP_DROP;
}
