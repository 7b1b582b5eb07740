/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * The `outbound` step of the function in TP_SOURCE, on what Linux sends out of a port.
 *
 * As in xdp.c, each function is a program, and the first has the parser built in. Linux runs TC
 * with soft interrupts off and never from within XDP, so the CPU's lane is free for it.
 */
#define TP_AT_TC
#include TP_SOURCE

#include <linux/pkt_cls.h>

#include "../core/ingress.h"

/* Enough for the headers of any likely packet, and of the one that an ICMP error quotes. */
#define TP_PULLED 512

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_MAP(tp_next, BPF_MAP_TYPE_PROG_ARRAY, 4);

/*
 * Whether the transport checksum is still to be finished. BPF cannot read that note, but Linux leaves
 * such a checksum alone when it is told of a change to the payload.
 */
tp_inline bool tp_is_offloaded(struct tp_ctx *ctx)
{
	const struct tp_headers *headers = tp_headers(ctx);
	u32 at = tp_checksum_offset(headers);
	struct tp_u16 *checksum = tp_data(ctx, at, sizeof(*checksum));
	u16 before, after;
	bool is_pseudo;

	if (!checksum || (headers->flow.protocol != TP_TCP && headers->flow.protocol != TP_UDP) ||
	    headers->flags & (TP_FIRST_FRAGMENT | TP_LATER_FRAGMENT))
		return false;
	before = checksum->value;
	is_pseudo =
		before == tp_fold(tp_sum_pseudo_header(&headers->flow, headers->end - headers->l4));
	/* The note alone may be about a packet inside this one. Segmented UDP lacks it if the NIC
	 * has no offload. So it is asked only when the two other signs disagree. */
	if (is_pseudo == !!ctx->md->gso_size)
		return is_pseudo;
	if (bpf_l4_csum_replace(ctx->md, at, 0, 1, sizeof(*checksum)))
		return false;
	checksum = tp_data(ctx, at, sizeof(*checksum));
	if (!checksum)
		return false;
	after = checksum->value;
	checksum->value = before;
	return after == before;
}

/* Pulling copies the packet's head, so it is done only where the short cut fails. */
tp_inline bool tp_parse_outbound(struct tp_ctx *ctx)
{
	u32 length = ctx->md->len, wanted = length < TP_PULLED ? length : TP_PULLED;

	if (!tp_parse_usual(ctx, length)) {
		if (tp_length(ctx) < wanted)
			bpf_skb_pull_data(ctx->md, wanted);
		if (tp_parse_frame(ctx, length))
			return false;
	}
	tp_barrier();
	if (tp_is_offloaded(ctx))
		tp_headers(ctx)->flags |= TP_PARTIAL_CHECKSUM;
	tp_barrier();
	return true;
}

/* TC_ACT_UNSPEC leaves the packet to the other programs and filters on the hook. */
tp_inline int tp_run(struct tp_ctx *ctx)
{
	if (tp_steps.outbound && tp_steps.outbound(ctx) == TP_DROP)
		return TC_ACT_SHOT;
	if (!(tp_stage(ctx)->flags & TP_STAGE_LAST))
		TP_JUMP(ctx->md, tp_next);
	return TC_ACT_UNSPEC;
}

TP_SECTION("tc") int tp_out_link(struct __sk_buff *skb)
{
	struct tp_ctx ctx;

	return tp_enter(&ctx, skb) ? tp_run(&ctx) : TC_ACT_UNSPEC;
}

TP_SECTION("tc") int tp_out_head(struct __sk_buff *skb)
{
	struct tp_ctx ctx;

	if (!tp_enter(&ctx, skb))
		return TC_ACT_UNSPEC;
	ctx.packet->port = tp_stage(&ctx)->port;
	/* It is not for twinpath to judge what Linux sends. */
	return tp_parse_outbound(&ctx) ? tp_run(&ctx) : TC_ACT_UNSPEC;
}
