/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Makes the translations of deferred.h, on what Linux sends. */
#pragma once

#include <twinpath/ip_in_ip.h>

#include "tc_redirect.h"

TP_HELPER(get_hash_recalc, u32, struct __sk_buff *skb);
TP_HELPER(get_prandom_u32, u32, void);

/* Looks `seen` up. */
tp_inline bool postrouting_find(struct tp_ctx *ctx)
{
	deferred_draft(ctx, &deferred_work(ctx)->seen,
		       tp_headers(ctx)->flags & TP_FORWARDED ? 0 : DEFERRED_OWN);
	return deferred_find(ctx, 0) == true;
}

tp_inline const struct tp_addr *postrouting_value(struct tp_ctx *ctx)
{
	return (const struct tp_addr *)&deferred_work(ctx)
		->insert.other.record.word[DEFERRED_VALUE];
}

/* Gives 1 if `seen` is for a stand-in on this interface. It then gets the backend, and its family. */
tp_inline int postrouting_find_backend_body(struct tp_ctx *ctx, u64 unused)
{
	struct tp_flow *seen = &deferred_work(ctx)->seen;
	u8 tag = seen->family == 4 ? seen->dst.word[0] >> 24 : seen->dst.word[1] >> 56;
	struct tp_addr stand_in = deferred_stand_in(seen->family, ctx->md->ifindex, tag);

	if (!tp_addr_equal(&seen->dst, &stand_in))
		return false;
	deferred_draft(ctx, seen, DEFERRED_OWN);
	if (deferred_find(ctx, 0) != true)
		return false;
	seen->dst = *postrouting_value(ctx);
	seen->family ^= 4 ^ 6;
	return true;
}
TP_COLD(postrouting_find_backend, postrouting_find_backend_body);

/* Wraps a packet for the backend in `seen`, now that Linux has let it through. Gives a verdict. */
tp_inline int postrouting_wrap_body(struct tp_ctx *ctx, u64 mtu)
{
	struct deferred_work *work = deferred_work(ctx);
	struct tp_headers *headers = tp_headers(ctx);
	bool is_across = postrouting_find_backend(ctx, 0) == true;
	struct tp_outer outer = { .family = work->seen.family, .ttl = TP_TUNNEL_TTL };
	u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO;
	bool ipv4 = outer.family == 4, fits;
	struct tp_eth *eth;

	work->seen = deferred_tunnel(&work->seen);
	if (!postrouting_find(ctx) || !tp_inherit_fields(ctx, &outer))
		return tp_drop(ctx, NO_SLOW_PATH);
	outer.payload = headers->end - headers->l3;
	outer.protocol = tp_ip_protocol(headers->flow.family);
	outer.label = ipv4 ? bpf_get_prandom_u32() : bpf_get_hash_recalc(ctx->md);
	fits = ctx->md->gso_size || outer.payload + tp_ip_size(outer.family) <= mtu;
	/* Offloads need the mark of a tunnel, and a buffer that has it cannot be cut into fragments. */
	if (fits)
		flags |= ipv4 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV6;
	if (bpf_skb_adjust_room(ctx->md, tp_ip_size(outer.family), BPF_ADJ_ROOM_MAC, flags))
		return tp_drop(ctx, NO_SLOW_PATH);
	headers->flow.src = *postrouting_value(ctx);
	headers->flow.dst = work->seen.dst;
	headers->flags = TP_REWRITTEN | TP_TUNNELLED | TP_WRAPPED | TP_DEFERRED;
	if (!tp_write_outer(ctx, &outer))
		return tp_drop(ctx, NO_SLOW_PATH);
	/* A stand-in's frame has no true neighbour's address. */
	if (fits && (!is_across || !headers->l3))
		return TP_NEXT;
	eth = tp_data(ctx, 0, sizeof(*eth));
	if (!eth || headers->l3 != sizeof(*eth) || (is_across && !fits))
		return tp_drop(ctx, TOO_BIG);
	eth->type_be = tp_be16(ipv4 ? TP_ETH_IPV4 : TP_ETH_IPV6);
	if (!tc_redirect_ask(ctx, ctx->md->ifindex, mtu))
		return tp_drop(ctx, NO_SLOW_PATH);
	return TP_REDIRECT;
}
TP_COLD(postrouting_wrap, postrouting_wrap_body);

/* RFC 792, RFC 4861 4.5. */
tp_inline bool postrouting_is_redirect(const struct tp_flow *flow)
{
	return flow->protocol == tp_icmp_protocol(flow->family) &&
	       flow->icmp_type == (flow->family == 4 ? 5 : 137);
}

/*
 * Gives 1 if a redirect is about a translated packet. It would name a backend, or lead a host past
 * NAT, so Linux's own NAT drops those too.
 */
tp_inline int postrouting_would_mislead_body(struct tp_ctx *ctx, u64 unused)
{
	struct deferred_work *work = deferred_work(ctx);
	u32 quote = tp_headers(ctx)->l4 + sizeof(struct tp_icmp);

	/* Two addresses, maybe the target's link address, and the head of the quote's option. */
	if (tp_flow(ctx)->family == 6) {
		const u8 *option = tp_data(ctx, quote + 2 * sizeof(struct tp_addr), 1);

		quote += 2 * sizeof(struct tp_addr) + (option && *option == 2 ? 16 : 8);
	}
	if (tp_parse_ip(ctx, &work->quoted, tp_flow(ctx)->family, quote, TP_NO_LIMIT))
		return false;
	tp_barrier();
	deferred_draft(ctx, &work->quoted.flow, 0);
	if (deferred_find(ctx, 0) == true)
		return true;
	work->seen = tp_flow_reverse(&work->quoted.flow);
	return postrouting_find(ctx);
}
TP_COLD(postrouting_would_mislead, postrouting_would_mislead_body);

/* Gives a verdict. After TP_REDIRECT the frame has a request for tc_redirect(). */
tp_inline int postrouting_translate_body(struct tp_ctx *ctx, u64 unused)
{
	struct deferred_work *work = deferred_work(ctx);
	const struct tp_record *record = &work->insert.other.record;
	bool is_error = deferred_read_quote(ctx, 0) == true && postrouting_find(ctx);
	u32 value;

	if (postrouting_is_redirect(tp_flow(ctx)) && postrouting_would_mislead(ctx, 0) == true)
		return tp_drop(ctx, REDIRECT);
	if (!is_error) {
		work->seen = *tp_flow(ctx);
		if (!postrouting_find(ctx))
			return TP_NEXT;
	}
	work->sent = work->seen;
	value = record->word[DEFERRED_PORTS] >> 32;
	if (tp_control_state(record->control) & DEFERRED_WRAP) {
		if (is_error)
			return TP_NEXT;
		work->sent.dst = *postrouting_value(ctx);
		deferred_rewrite(ctx, false);
		return postrouting_wrap(ctx, value);
	}
	work->sent.src = *postrouting_value(ctx);
	work->sent.word = work->seen.word >> 32 << 32 | value;
	deferred_rewrite(ctx, is_error);
	if (tp_headers(ctx)->flags & TP_FORWARDED)
		tp_headers(ctx)->flags |= TP_DEFERRED;
	return TP_NEXT;
}
TP_COLD(postrouting_translate, postrouting_translate_body);

/* Of the host's own packets, only an error, a redirect or a reset can answer one that was translated. */
tp_inline bool postrouting_may_be_due(struct tp_ctx *ctx)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct tp_tcp *tcp;

	if (headers->flags & TP_FORWARDED)
		return headers->flow.family;
	if (headers->flow.protocol != TP_TCP)
		return tp_is_icmp_error(&headers->flow) || postrouting_is_redirect(&headers->flow);
	tcp = tp_data(ctx, headers->l4, sizeof(*tcp));
	return tcp && tcp->flags & TP_TCP_RST;
}
