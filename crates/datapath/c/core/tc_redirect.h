/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Carries out the requests of tc_redirect_request.h, at TC.
 *
 * To send, it goes to Linux's neighbour layer, which resolves the next hop, holds the packet
 * meanwhile, and passes it through the device's filters and qdisc. No hook of netfilter's is on
 * that way, and no check of the source. That suits a tunnel from this host's own address, and any
 * packet while the host's rules are to be ignored.
 */
#pragma once

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#include "tc_redirect_request.h"

#define TC_REDIRECT_INET 2
#define TC_REDIRECT_INET6 10
/* bpf_skb_adjust_room() takes less than a page away at a time. */
#define TC_REDIRECT_MAX_PIECE 4088
#define TC_REDIRECT_MAX_PIECES 64

TP_HELPER(check_mtu, long, void *skb, u32 ifindex, u32 *mtu, int more, u64 flags);
TP_HELPER(clone_redirect, long, struct __sk_buff *skb, u32 ifindex, u64 flags);
TP_HELPER(fib_lookup, long, void *skb, struct bpf_fib_lookup *query, int size, u32 flags);
TP_HELPER(redirect_neigh, long, u32 ifindex, struct bpf_redir_neigh *hop, int size, u64 flags);
TP_HELPER(skb_adjust_room, long, struct __sk_buff *skb, int delta, u32 mode, u64 flags);
TP_HELPER(skb_change_tail, long, struct __sk_buff *skb, u32 length, u64 flags);
TP_HELPER(skb_change_type, long, struct __sk_buff *skb, u32 type);

tp_inline bool tc_redirect_is_asked(struct tp_ctx *ctx)
{
	const struct tp_mac *dst = tp_data(ctx, 0, sizeof(*dst));
	struct tp_mac secret;

	return dst && tc_redirect_secret(ctx, &secret) && tp_mac_equal(dst, &secret);
}

tp_inline int tc_redirect_drop(struct tp_ctx *ctx, u32 reason)
{
	tp_count(ctx, reason);
	return TC_ACT_SHOT;
}

tp_inline bool tc_redirect_set_fragment(struct tp_ctx *ctx, u32 l3, u32 payload, u32 field)
{
	struct tp_ipv4 *ip = tp_data(ctx, l3, sizeof(*ip));

	if (!ip)
		return false;
	ip->length_be = tp_be16(sizeof(*ip) + payload);
	ip->fragment_be = tp_be16(field);
	ip->checksum = 0;
	tp_barrier();
	ip->checksum = ~tp_fold(tp_sum_words(ip, sizeof(*ip) / 4));
	return true;
}

/*
 * Sends the first fragment of an IPv4 packet, and leaves the rest: RFC 791 3.2. The fragment is a
 * copy of the whole. It goes to this device's egress, or with BPF_F_INGRESS to its ingress, and the
 * program there cuts it short. Gives the rest's length, or -1.
 */
tp_inline int tc_redirect_split(struct tp_ctx *ctx, u32 l3, u32 mtu, u32 side)
{
	const struct tp_ipv4 *ip = tp_data(ctx, l3, sizeof(*ip));
	u32 piece = (mtu - sizeof(*ip)) & ~7u, field, rest;

	if (!ip || ip->version_length != 0x45 || ip->fragment_be & tp_be16(TP_IPV4_DONT_FRAGMENT))
		return -1;
	piece = piece < TC_REDIRECT_MAX_PIECE ? piece : TC_REDIRECT_MAX_PIECE;
	field = tp_be16(ip->fragment_be);
	rest = tp_be16(ip->length_be) - sizeof(*ip) - piece;
	if (!tc_redirect_set_fragment(ctx, l3, piece, field | TP_IPV4_MORE_FRAGMENTS))
		return -1;
	bpf_clone_redirect(ctx->md, ctx->md->ifindex, side);
	if (bpf_skb_adjust_room(ctx->md, -piece, BPF_ADJ_ROOM_NET, 0) ||
	    !tc_redirect_set_fragment(ctx, l3, rest, field + piece / 8))
		return -1;
	return sizeof(*ip) + rest;
}

tp_inline int tc_redirect_fragment_body(struct tp_ctx *ctx, u64 mtu)
{
	return tc_redirect_split(ctx, sizeof(struct tp_eth), mtu, 0);
}
TP_COLD(tc_redirect_fragment, tc_redirect_fragment_body);

/* Where the mirror had no route, as under policy rules. Gives the interface, or zero. */
tp_inline u32 tc_redirect_route(struct tp_ctx *ctx, u32 l3, bool ipv4, struct bpf_redir_neigh *hop)
{
	struct bpf_fib_lookup query = { .family = ipv4 ? TC_REDIRECT_INET : TC_REDIRECT_INET6,
					.ifindex = ctx->md->ifindex };
	const struct tp_ipv4 *v4 = tp_data(ctx, l3, sizeof(*v4));
	const struct tp_ipv6 *v6 = tp_data(ctx, l3, sizeof(*v6));
	long result;

	if (ipv4 && v4) {
		query.tos = v4->tos;
		query.l4_protocol = v4->protocol;
		query.ipv4_src = v4->src_be;
		query.ipv4_dst = v4->dst_be;
	} else if (v6) {
		query.l4_protocol = v6->next;
		__builtin_memcpy(query.ipv6_src, v6->src_be, sizeof(v6->src_be));
		__builtin_memcpy(query.ipv6_dst, v6->dst_be, sizeof(v6->dst_be));
	}
	/* Without a length, it finds a packet too big only after it has found the way. */
	result = bpf_fib_lookup(ctx->md, &query, sizeof(query), 0);
	if (result != BPF_FIB_LKUP_RET_SUCCESS && result != BPF_FIB_LKUP_RET_NO_NEIGH &&
	    result != BPF_FIB_LKUP_RET_FRAG_NEEDED)
		return 0;
	hop->nh_family = query.family;
	__builtin_memcpy(hop->ipv6_nh, query.ipv6_dst, sizeof(hop->ipv6_nh));
	return query.ifindex;
}

/* Gives a TC action. */
tp_inline int tc_redirect_body(struct tp_ctx *ctx, u64 unused)
{
	const struct {
		struct tc_redirect_request request;
		u16 ip[3];
	} *frame = tp_data(ctx, 0, sizeof(*frame));
	struct bpf_redir_neigh hop = {};
	u32 ifindex, mtu, length;
	bool ipv4;

	if (!frame)
		return TC_ACT_SHOT;
	ifindex = frame->request.ifindex[0] | (u32)frame->request.ifindex[1] << 16;
	mtu = frame->request.mtu;
	ipv4 = frame->request.type_be == tp_be16(TP_ETH_IPV4);
	length = ipv4 ? tp_be16(frame->ip[1]) : sizeof(struct tp_ipv6) + tp_be16(frame->ip[2]);
	bpf_skb_change_type(ctx->md, PACKET_HOST);
	if (mtu == TC_REDIRECT_ARRIVE)
		return bpf_redirect(ifindex, BPF_F_INGRESS);
	if (!ifindex) {
		ifindex = tc_redirect_route(ctx, sizeof(struct tp_eth), ipv4, &hop);
		mtu = 0;
		if (!ifindex || bpf_check_mtu(ctx->md, ifindex, &mtu, 0, 0) < 0)
			return tc_redirect_drop(ctx, NO_SLOW_PATH);
	}
	/* What GRO has merged is cut up again on its way out. */
	if (!ctx->md->gso_size) {
		if (ctx->md->len > sizeof(struct tp_eth) + length &&
		    bpf_skb_change_tail(ctx->md, sizeof(struct tp_eth) + length, 0))
			return tc_redirect_drop(ctx, NO_SLOW_PATH);
#pragma nounroll
		for (u32 i = 0; length > mtu; i++) {
			int rest = ipv4 && i < TC_REDIRECT_MAX_PIECES
					   ? tc_redirect_fragment(ctx, mtu)
					   : -1;

			if (rest < 0)
				return tc_redirect_drop(ctx, TOO_BIG);
			length = rest;
		}
	}
	if (hop.nh_family)
		return bpf_redirect_neigh(ifindex, &hop, sizeof(hop), 0);
	return bpf_redirect_neigh(ifindex, NULL, 0, 0);
}
TP_COLD(tc_redirect, tc_redirect_body);
