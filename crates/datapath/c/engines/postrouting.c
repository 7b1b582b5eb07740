/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * The egress stage's two programs at TC. One parses what Linux sends out of an interface, makes the
 * translations that were deferred, and leads to the functions' `outbound` steps. The other is at a
 * port's ingress, and takes the frames that ask for a TC redirect.
 */
#define TP_AT_TC
#include "../core/egress_counters.h"

#include "../core/ingress_tc.h"
#include "../core/postrouting.h"
#include "tc.h"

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
	u32 length = ctx->md->len;
	bool has_link = !(tp_stage(ctx)->flags & TP_STAGE_NO_LINK_HEADER);

	if (!has_link || !tp_parse_fast(ctx, length)) {
		tp_pull_headers(ctx);
		if (has_link ? tp_parse_frame(ctx, length) : tp_parse_packet(ctx, length))
			return false;
	}
	tp_barrier();
	if (ctx->md->ingress_ifindex)
		tp_headers(ctx)->flags |=
			TP_FORWARDED | (ctx->md->pkt_type == PACKET_HOST ? TP_ROUTE : 0);
	return true;
}

TP_SECTION("tc") int tp_postrouting(struct __sk_buff *skb)
{
	int verdict = TP_NEXT;
	struct tp_ctx ctx;
	bool may_be_due;

	if (!tp_enter(&ctx, skb))
		return TC_ACT_UNSPEC;
	ctx.packet->port = tp_stage(&ctx)->port;
	if (tc_redirect_is_asked(&ctx))
		return tc_redirect(&ctx, 0);
	/* It is not for twinpath to judge what Linux sends. */
	if (!tp_parse_outbound(&ctx))
		return TC_ACT_UNSPEC;
	may_be_due = postrouting_may_be_due(&ctx);
	if (!may_be_due && tp_stage(&ctx)->flags & TP_STAGE_LAST)
		return TC_ACT_UNSPEC;
	tp_barrier();
	if (tp_is_offloaded(&ctx))
		tp_headers(&ctx)->flags |= TP_PARTIAL_CHECKSUM;
	tp_barrier();
	if (may_be_due)
		verdict = postrouting_translate(&ctx, 0);
	return verdict == TP_REDIRECT ? tc_redirect(&ctx, 0) : tp_go_on(&ctx, verdict);
}

TP_SECTION("tc") int tp_tc_redirect(struct __sk_buff *skb)
{
	struct tp_ctx ctx = { .md = skb };

	if (!tc_redirect_is_asked(&ctx) || !tp_enter(&ctx, skb))
		return TC_ACT_UNSPEC;
	ctx.packet->port = tp_stage(&ctx)->port;
	return tc_redirect(&ctx, 0);
}
