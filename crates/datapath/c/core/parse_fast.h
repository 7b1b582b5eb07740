/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A short cut past the parser for the usual frame: untagged TCP or UDP, with no option, extension
 * or fragment, and nothing odd about its lengths. It judges nothing. What it does not recognise
 * goes to the parser, and what it does gets the headers that the parser would have given.
 */
#pragma once

#include <twinpath/checksum.h>

struct tp_fast_ipv4 {
	struct tp_eth eth;
	/* Bytes, since a struct here would be padded for BPF. */
	u8 ip[sizeof(struct tp_ipv4)];
	u8 l4[sizeof(struct tp_udp)];
};

/* Gives tp_flow.word, or zero. `length` is what the IP header leaves for the transport. */
tp_inline u64 tp_fast_transport(struct tp_ctx *ctx, const struct tp_udp *udp, u32 l4, u8 family,
				u32 protocol, u32 length)
{
	const struct tp_tcp *tcp;
	u32 header;

	if (protocol == TP_UDP)
		return tp_be16(udp->length_be) == length && length >= sizeof(*udp)
			       ? tp_flow_word(udp->ports_be, TP_UDP, family, 0, true)
			       : 0;
	tcp = tp_data(ctx, l4, sizeof(*tcp));
	if (protocol != TP_TCP || !tcp)
		return 0;
	header = (tcp->data_offset >> 4) * 4;
	return header >= sizeof(*tcp) && header <= length
		       ? tp_flow_word(tcp->ports_be, TP_TCP, family, 0, true)
		       : 0;
}

/* `l3`, `l4` and `flags` in one store. */
tp_inline void tp_fast_offsets(struct tp_headers *out, u32 l4, u32 end)
{
	_Static_assert(offsetof(struct tp_headers, flags) == offsetof(struct tp_headers, l3) + 4,
		       "");
	*(u64 *)&out->l3 = sizeof(struct tp_eth) | l4 << 16;
	out->end = end;
}

/*
 * These two read the packet at `l3`, whose header and eight bytes more are in the frame. They give
 * the offset of its end, or zero and leave `flow` as it was.
 */
tp_inline u32 tp_fast_ipv4(struct tp_ctx *ctx, struct tp_flow *flow, const struct tp_ipv4 *ip,
			   u32 l3, u32 limit)
{
	const u32 l4 = l3 + sizeof(*ip);
	u32 end = l3 + tp_be16(ip->length_be);
	u64 word, src = ip->src_be, dst = ip->dst_be;

	if (ip->version_length != 0x45 || ip->fragment_be & ~tp_be16(TP_IPV4_DONT_FRAGMENT) ||
	    end > limit || end < l4)
		return 0;
	/* A right checksum makes the sum a multiple of 65535, and only those come out small when
	 * multiplied by its inverse modulo 2^64. */
	if ((tp_sum_words(ip, 3) + src + dst) * 0xfffefffefffeffff >> 20)
		return 0;
	word = tp_fast_transport(ctx, (const void *)(ip + 1), l4, 4, ip->protocol, end - l4);
	if (!word)
		return 0;
	*flow = (struct tp_flow){ { { src } }, { { dst } }, { word } };
	return end;
}

tp_inline u32 tp_fast_ipv6(struct tp_ctx *ctx, struct tp_flow *flow, const struct tp_ipv6 *ip,
			   u32 l3, u32 limit)
{
	const u32 l4 = l3 + sizeof(*ip);
	u32 length = tp_be16(ip->payload_be);
	u64 word;

	if ((ip->version_label_be & 0xf0) != 0x60 || l4 + length > limit)
		return 0;
	word = tp_fast_transport(ctx, (const void *)(ip + 1), l4, 6, ip->next, length);
	if (!word)
		return 0;
	*flow = (struct tp_flow){ { { ip->src_be[0], ip->src_be[1] } },
				  { { ip->dst_be[0], ip->dst_be[1] } },
				  { word } };
	return l4 + length;
}

tp_inline bool tp_parse_fast_ipv4(struct tp_ctx *ctx, const struct tp_fast_ipv4 *frame, u32 limit)
{
	struct tp_headers *out = tp_headers(ctx);
	u32 end = tp_fast_ipv4(ctx, &out->flow, (const void *)frame->ip, sizeof(frame->eth), limit);

	if (end)
		tp_fast_offsets(out, offsetof(struct tp_fast_ipv4, l4), end);
	return end;
}

tp_inline bool tp_parse_fast_ipv6(struct tp_ctx *ctx, u32 limit)
{
	const u32 l3 = sizeof(struct tp_eth), l4 = l3 + sizeof(struct tp_ipv6);
	const u8 *frame = tp_data(ctx, 0, l4 + sizeof(struct tp_udp));
	struct tp_headers *out = tp_headers(ctx);
	u32 end = frame ? tp_fast_ipv6(ctx, &out->flow, (const void *)(frame + l3), l3, limit) : 0;

	if (end)
		tp_fast_offsets(out, l4, end);
	return end;
}

tp_inline bool tp_parse_fast(struct tp_ctx *ctx, u32 limit)
{
	const struct tp_fast_ipv4 *frame = tp_data(ctx, 0, sizeof(*frame));

	if (!frame)
		return false;
	if (frame->eth.type_be == tp_be16(TP_ETH_IPV4))
		return tp_parse_fast_ipv4(ctx, frame, limit);
	return frame->eth.type_be == tp_be16(TP_ETH_IPV6) && tp_parse_fast_ipv6(ctx, limit);
}
