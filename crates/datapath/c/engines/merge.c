/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * GRO for what a worker hands to Linux: TCP segments or datagrams in a row become one frame, if
 * segmentation would give the same ones back. The kernel engine has Linux's own GRO for this.
 */
#include <twinpath/checksum.h>
#include <twinpath/parse.h>

#include "entry.h"

#define MAX_HEADERS sizeof((struct tp_merged){}.headers)
/* Of struct virtio_net_hdr. */
#define NEEDS_CHECKSUM 1
#define GSO_TCPV4 1
#define GSO_TCPV6 4
#define GSO_UDP_L4 5

#define L3 ((u32)sizeof(struct tp_eth))

struct segment {
	const u8 *start;
	u32 l4;
	u32 payload; /* its offset */
	u32 length; /* of the payload */
	u8 protocol;
};

tp_inline bool is_ipv4(const struct segment *segment)
{
	return segment->l4 == L3 + sizeof(struct tp_ipv4);
}

tp_inline struct tp_ipv4 *ipv4_of(const struct segment *segment)
{
	return (struct tp_ipv4 *)(segment->start + L3);
}

tp_inline struct tp_ipv6 *ipv6_of(const struct segment *segment)
{
	return (struct tp_ipv6 *)(segment->start + L3);
}

tp_inline struct tp_tcp *tcp_of(const struct segment *segment)
{
	return (struct tp_tcp *)(segment->start + segment->l4);
}

tp_inline struct tp_udp *udp_of(const struct segment *segment)
{
	return (struct tp_udp *)(segment->start + segment->l4);
}

tp_inline bool is_tcp(const struct segment *segment)
{
	return segment->protocol == TP_TCP;
}

/* False unless it has data, and a checksum or no flag but ACK and PSH. */
static bool parse_transport(u32 end, struct segment *segment)
{
	u32 size = is_tcp(segment) ? sizeof(struct tp_tcp) : sizeof(struct tp_udp);

	if (end < segment->l4 + size)
		return false;
	segment->payload =
		segment->l4 + (is_tcp(segment) ? (tcp_of(segment)->data_offset >> 4) * 4 : size);
	segment->length = end - segment->payload;
	if (segment->payload < segment->l4 + size || segment->payload >= end)
		return false;
	if (is_tcp(segment))
		return (tcp_of(segment)->flags & ~TP_TCP_PSH) == TP_TCP_ACK;
	return segment->protocol == TP_UDP && udp_of(segment)->checksum &&
	       segment->l4 + tp_be16(udp_of(segment)->length_be) == end;
}

/*
 * False also unless it is untagged, unpadded and whole. Without DF it may be on its way to
 * tc_redirect(), which makes no fragments of a merged frame.
 */
static bool parse(struct tp_bytes frame, struct segment *segment)
{
	const struct tp_eth *eth = (const void *)frame.start;

	segment->start = frame.start;
	if (frame.length < L3 + sizeof(struct tp_ipv6))
		return false;
	if (eth->type_be == tp_be16(TP_ETH_IPV4)) {
		const struct tp_ipv4 *ip = ipv4_of(segment);

		segment->l4 = L3 + sizeof(*ip);
		segment->protocol = ip->protocol;
		if (ip->version_length != 0x45 ||
		    ip->fragment_be != tp_be16(TP_IPV4_DONT_FRAGMENT) ||
		    L3 + tp_be16(ip->length_be) != frame.length)
			return false;
	} else {
		const struct tp_ipv6 *ip = ipv6_of(segment);

		segment->l4 = L3 + sizeof(*ip);
		segment->protocol = ip->next;
		if (eth->type_be != tp_be16(TP_ETH_IPV6) ||
		    segment->l4 + tp_be16(ip->payload_be) != frame.length)
			return false;
	}
	return parse_transport(frame.length, segment);
}

static u64 sum_pseudo_header(const struct segment *segment)
{
	u64 sum = tp_be16(segment->protocol) +
		  tp_be16(segment->payload - segment->l4 + segment->length);

	return sum +
	       (is_ipv4(segment)
			? tp_sum_words(&ipv4_of(segment)->src_be, 2)
			: tp_sum_words(segment->start + L3 + offsetof(struct tp_ipv6, src_be), 8));
}

/* Linux takes the checksums of a merged frame on trust. */
static bool is_sound(const struct segment *segment)
{
	u32 length = segment->payload - segment->l4 + segment->length, tail = 0;
	const struct tp_u32 *words = (const void *)tcp_of(segment);
	u64 sum = sum_pseudo_header(segment);

	for (u32 i = 0; i < length / 4; i++)
		sum += words[i].value;
	__builtin_memcpy(&tail, &words[length / 4], length % 4);
	return tp_fold(sum + tail) == 0xffff &&
	       (!is_ipv4(segment) || tp_fold(tp_sum_words(ipv4_of(segment), 5)) == 0xffff);
}

/* Copies the headers to `to`, with the lengths for `length` bytes of payload, and no checksums. */
static struct segment rewrite(u8 *to, const struct segment *from, u32 length)
{
	struct segment copy = { to, from->l4, from->payload, length, from->protocol };

	__builtin_memcpy(to, from->start, from->payload);
	if (is_ipv4(&copy)) {
		ipv4_of(&copy)->length_be = tp_be16(copy.payload - L3 + length);
		ipv4_of(&copy)->checksum = 0;
	} else {
		ipv6_of(&copy)->payload_be = tp_be16(copy.payload - copy.l4 + length);
	}
	if (is_tcp(&copy))
		tcp_of(&copy)->checksum = 0;
	else
		*udp_of(&copy) = (struct tp_udp){ udp_of(from)->ports_be,
						  tp_be16(sizeof(struct tp_udp) + length), 0 };
	return copy;
}

/* Whether segmentation would make `next` after `nth` full segments like the first. */
static bool follows(const struct segment *first, u32 nth, const struct segment *next)
{
	u8 expected_bytes[MAX_HEADERS], seen_bytes[MAX_HEADERS];
	struct segment expected, seen;

	if (next->payload != first->payload || next->length > first->length ||
	    next->protocol != first->protocol ||
	    udp_of(next)->ports_be != udp_of(first)->ports_be ||
	    first->payload - L3 + nth * first->length + next->length > TP_MAX_IP_LENGTH)
		return false;
	expected = rewrite(expected_bytes, first, 0);
	seen = rewrite(seen_bytes, next, 0);
	if (is_ipv4(first))
		ipv4_of(&expected)->id_be = tp_be16(tp_be16(ipv4_of(first)->id_be) + nth);
	if (is_tcp(first)) {
		tcp_of(&expected)->sequence_be =
			tp_be32(tp_be32(tcp_of(first)->sequence_be) + nth * first->length);
		tcp_of(&seen)->flags &= ~TP_TCP_PSH;
	}
	return !__builtin_memcmp(expected_bytes, seen_bytes, first->payload);
}

u32 tp_merge(const struct tp_bytes *frames, u32 count, bool with_udp, struct tp_merged *merged)
{
	struct segment first, last, next, whole;
	u32 taken = 1;

	if (count < 2 || !parse(frames[0], &first) || !(with_udp || is_tcp(&first)))
		return 1;
	for (last = first; taken < count; taken++, last = next)
		if (last.length != first.length ||
		    (is_tcp(&last) && tcp_of(&last)->flags & TP_TCP_PSH) ||
		    !parse(frames[taken], &next) || !follows(&first, taken, &next) ||
		    !is_sound(&next))
			break;
	if (taken == 1 || !is_sound(&first))
		return 1;

	whole = rewrite(merged->headers, &first, (taken - 1) * first.length + last.length);
	if (is_ipv4(&whole))
		ipv4_of(&whole)->checksum = ~tp_fold(tp_sum_words(ipv4_of(&whole), 5));
	merged->offload = (struct tp_offload){
		.flags = NEEDS_CHECKSUM,
		.gso_type = GSO_UDP_L4,
		.header_length = whole.payload,
		.gso_size = first.length,
		.checksum_start = whole.l4,
		.checksum_offset = offsetof(struct tp_udp, checksum),
	};
	if (is_tcp(&whole)) {
		tcp_of(&whole)->flags = tcp_of(&last)->flags;
		merged->offload.gso_type = is_ipv4(&whole) ? GSO_TCPV4 : GSO_TCPV6;
		merged->offload.checksum_offset = offsetof(struct tp_tcp, checksum);
	}
	((struct tp_u16 *)(whole.start + whole.l4 + merged->offload.checksum_offset))->value =
		tp_fold(sum_pseudo_header(&whole));
	return taken;
}
