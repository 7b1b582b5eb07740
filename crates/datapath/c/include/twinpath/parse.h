/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Parses one IP packet, anywhere in a frame.
 *
 * Lengths are judged against `limit`, the offset at which the data is known to end. The frame may
 * hold less than that: a capture with a short snap length, or the quote in an ICMP error. A header
 * that is cut off in this way is no fault, and parsing ends with what came before it.
 */
#pragma once

#include "checksum.h"

#define TP_MAX_EXTENSIONS 8
#define TP_MAX_IP_LENGTH 0xffff
/* The `limit` of a quoted packet, whose real length nothing tells. */
#define TP_NO_LIMIT 0x20000

tp_inline enum tp_fault tp_parse_transport(struct tp_ctx *ctx, struct tp_headers *out, u8 family,
					   u8 protocol, u32 l4, u32 end, u32 flags)
{
	bool is_icmp = protocol == tp_icmp_protocol(family);
	u64 word = tp_flow_word(0, protocol, family, 0, false);
	const struct tp_udp *first;
	u32 length = end - l4;

	out->l4 = l4;
	out->flags = flags;
	out->flow.word = word;
	if (tp_unlikely(flags & TP_LATER_FRAGMENT))
		return TP_SOUND;
	if (protocol != TP_UDP && protocol != TP_TCP && protocol != TP_SCTP && !is_icmp)
		return TP_SOUND;
	/* A first fragment too must hold the whole header: RFC 1858 3.2, RFC 7112. */
	if (tp_unlikely(length < sizeof(*first)))
		return TP_BAD_TRANSPORT;
	first = tp_data(ctx, l4, sizeof(*first));
	if (!first)
		return TP_SOUND;
	word |= tp_flow_word(0, 0, 0, 0, true);
	if (protocol == TP_UDP) {
		u32 claimed = tp_be16(first->length_be);

		if (tp_unlikely(claimed < sizeof(*first)))
			return TP_BAD_TRANSPORT;
		if (tp_unlikely(claimed > length) && !(flags & TP_FIRST_FRAGMENT))
			return TP_BAD_TRANSPORT;
		word |= first->ports_be;
	} else if (is_icmp) {
		const struct tp_icmp *icmp = (const struct tp_icmp *)first;
		u32 id = tp_is_icmp_query(family, icmp->type) ? icmp->value_be << 16 : 0;

		word |= tp_flow_word(id, 0, 0, icmp->type, false);
	} else {
		word |= first->ports_be;
		if (protocol == TP_TCP) {
			const struct tp_tcp *tcp = tp_data(ctx, l4, sizeof(*tcp));
			u32 claimed = tcp ? (tcp->data_offset >> 4) * 4 : sizeof(*tcp);

			if (tp_unlikely(claimed < sizeof(*tcp) || claimed > length))
				return TP_BAD_TRANSPORT;
		} else if (length < 12) {
			return TP_BAD_TRANSPORT;
		}
	}
	out->flow.word = word;
	return TP_SOUND;
}

/* The flag for a fragment of `length` bytes at `offset`, or 0 if it is malformed. */
tp_inline u32 tp_fragment_flag(u32 offset, u32 length, u8 protocol)
{
	if (!offset)
		return TP_FIRST_FRAGMENT;
	/* At offset 8 it would overwrite the TCP flags that a filter has seen: RFC 1858 4.2. */
	if (offset + length > TP_MAX_IP_LENGTH || (protocol == TP_TCP && offset == 8))
		return 0;
	return TP_LATER_FRAGMENT;
}

tp_inline bool tp_ipv4_checksum_holds(struct tp_ctx *ctx, const struct tp_ipv4 *ip, u32 l3,
				      u32 header_length)
{
	u64 sum = tp_sum_words(ip, sizeof(*ip) / 4);
	bool unset = !ip->checksum;
	int options = 0;

	if (tp_unlikely(header_length > sizeof(*ip)))
		options = tp_sum_bytes(ctx, l3 + sizeof(*ip), header_length - sizeof(*ip));
	if (tp_likely(options < 0 || tp_fold(sum + (u16)options) == 0xffff))
		return true;
	/* A capture taken on the sender may predate the NIC's filling it in. */
	return unset && tp_stage(ctx)->flags & TP_STAGE_REPLAY;
}

tp_inline enum tp_fault tp_parse_ipv4(struct tp_ctx *ctx, struct tp_headers *out, u32 l3, u32 limit)
{
	const struct tp_ipv4 *ip = tp_data(ctx, l3, sizeof(*ip));
	u32 header_length, length, fragment, flags = 0;
	u8 protocol;

	if (!ip)
		return l3 + sizeof(*ip) > limit ? TP_BAD_TRUNCATED : TP_SOUND;
	header_length = sizeof(*ip);
	if (tp_unlikely(ip->version_length != 0x45)) {
		if (ip->version_length >> 4 != 4)
			return TP_BAD_VERSION;
		header_length = (ip->version_length & 0xf) * 4;
		if (header_length < sizeof(*ip))
			return TP_BAD_HEADER_LENGTH;
		flags = TP_OPTIONS;
	}
	length = tp_be16(ip->length_be);
	if (tp_unlikely(length < header_length))
		return TP_BAD_TOTAL_LENGTH;
	if (tp_unlikely(l3 + length > limit))
		return TP_BAD_TRUNCATED;
	protocol = ip->protocol;
	out->flow.src = (struct tp_addr){ { ip->src_be } };
	out->flow.dst = (struct tp_addr){ { ip->dst_be } };
	out->end = l3 + length;
	fragment = ip->fragment_be & tp_be16(TP_IPV4_MORE_FRAGMENTS | TP_IPV4_OFFSET);
	if (tp_unlikely(fragment)) {
		u32 offset = (tp_be16(fragment) & TP_IPV4_OFFSET) * 8;
		u32 flag = tp_fragment_flag(offset, length, protocol);

		if (!flag)
			return TP_BAD_FRAGMENT;
		flags |= flag;
		out->fragment_id = ip->id_be;
	}
	/* Routers quote headers whose TTL they have changed and whose checksum they have not. */
	if (limit != TP_NO_LIMIT && !tp_ipv4_checksum_holds(ctx, ip, l3, header_length))
		return TP_BAD_CHECKSUM;
	return tp_parse_transport(ctx, out, 4, protocol, l3 + header_length, l3 + length, flags);
}

tp_inline bool tp_is_extension(u8 protocol)
{
	return protocol == TP_HOP_BY_HOP || protocol == TP_ROUTING || protocol == TP_FRAGMENT ||
	       protocol == TP_AH || protocol == TP_DEST_OPTIONS;
}

/* Moves `l4` and `protocol` past the extension header that they point at: RFC 8200 4. */
tp_inline enum tp_fault tp_skip_extension(struct tp_headers *out,
					  const struct tp_ipv6_extension *ext)
{
	u32 size = (ext->length + 1) * 8;

	if (out->flow.protocol == TP_HOP_BY_HOP) {
		out->flags |= TP_OPTIONS;
	} else if (out->flow.protocol == TP_AH) {
		size = (ext->length + 2) * 4;
	} else if (out->flow.protocol == TP_FRAGMENT) {
		u32 field = tp_be16(ext->fragment_be), offset = field & ~7u;

		size = sizeof(*ext);
		if (out->flags & TP_FIRST_FRAGMENT)
			return TP_BAD_FRAGMENT;
		/* With no offset and no more to come, the packet is whole: RFC 6946. */
		if (offset || field & 1) {
			u32 flag = tp_fragment_flag(offset, out->end - out->l4 - size, ext->next);

			if (!flag)
				return TP_BAD_FRAGMENT;
			out->flags |= flag;
			out->fragment_id = ext->id_be;
		}
	}
	if (out->l4 + size > out->end)
		return TP_BAD_EXTENSIONS;
	out->l4 += size;
	out->flow.protocol = ext->next;
	return TP_SOUND;
}

/* The loop's state is in `out`, where the verifier does not tell its many values apart. */
tp_inline enum tp_fault tp_skip_extensions(struct tp_ctx *ctx, struct tp_headers *out)
{
#pragma nounroll
	for (u32 i = 0; i < TP_MAX_EXTENSIONS; i++) {
		const struct tp_ipv6_extension *ext = tp_data(ctx, out->l4, sizeof(*ext));
		enum tp_fault fault;

		if (out->l4 + sizeof(*ext) > out->end)
			return TP_BAD_EXTENSIONS;
		if (!ext)
			return TP_SOUND;
		fault = tp_skip_extension(out, ext);
		if (fault)
			return fault;
		tp_barrier();
		if (out->flags & TP_LATER_FRAGMENT || !tp_is_extension(out->flow.protocol))
			return TP_SOUND;
	}
	return TP_BAD_EXTENSIONS;
}

tp_inline enum tp_fault tp_parse_ipv6(struct tp_ctx *ctx, struct tp_headers *out, u32 l3, u32 limit)
{
	const struct tp_ipv6 *ip = tp_data(ctx, l3, sizeof(*ip));
	u32 l4 = l3 + sizeof(*ip), end;
	enum tp_fault fault;
	u8 protocol;

	if (!ip)
		return l4 > limit ? TP_BAD_TRUNCATED : TP_SOUND;
	if (tp_unlikely((ip->version_label_be & 0xf0) != 0x60))
		return TP_BAD_VERSION;
	end = l4 + tp_be16(ip->payload_be);
	if (tp_unlikely(end > limit))
		return TP_BAD_TRUNCATED;
	protocol = ip->next;
	out->flow.src = (struct tp_addr){ { ip->src_be[0], ip->src_be[1] } };
	out->flow.dst = (struct tp_addr){ { ip->dst_be[0], ip->dst_be[1] } };
	out->end = end;
	if (tp_likely(protocol == TP_TCP || protocol == TP_UDP))
		return tp_parse_transport(ctx, out, 6, protocol, l4, end, 0);
	out->l4 = l4;
	out->flow.word = tp_flow_word(0, protocol, 6, 0, false);
	if (tp_is_extension(protocol)) {
		fault = tp_skip_extensions(ctx, out);
		if (fault)
			return fault;
	}
	tp_barrier();
	return tp_parse_transport(ctx, out, 6, out->flow.protocol, out->l4, out->end, out->flags);
}

/* Any `family` but 4 and 6 gives the headers of a frame that is not IP. */
tp_inline enum tp_fault tp_parse_ip(struct tp_ctx *ctx, struct tp_headers *out, u8 family, u32 l3,
				    u32 limit)
{
	out->l3 = l3;
	out->flags = 0;
	out->flow.word = 0;
	if (family == 4)
		return tp_parse_ipv4(ctx, out, l3, limit);
	if (family == 6)
		return tp_parse_ipv6(ctx, out, l3, limit);
	return TP_SOUND;
}
