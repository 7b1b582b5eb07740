/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * GRO for what a worker hands to Linux: TCP segments in a row become one frame, if segmentation
 * would give the same ones back. The kernel engine has Linux's own GRO for this.
 */
#include <twinpath/checksum.h>
#include <twinpath/parse.h>

#include "entry.h"

#define MAX_HEADERS sizeof((struct tp_merged){}.headers)
/* Of struct virtio_net_hdr. */
#define NEEDS_CHECKSUM 1
#define GSO_TCPV4 1
#define GSO_TCPV6 4

#define L3 ((u32)sizeof(struct tp_eth))

struct segment {
	const u8 *start;
	u32 l4;
	u32 payload; /* its offset */
	u32 length; /* of the payload */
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

/* False unless it is untagged, unpadded and whole, has data, and no flag but ACK and PSH. */
static bool parse(struct tp_bytes frame, struct segment *segment)
{
	const struct tp_eth *eth = (const void *)frame.start;

	segment->start = frame.start;
	if (frame.length < L3 + sizeof(struct tp_ipv6))
		return false;
	if (eth->type_be == tp_be16(TP_ETH_IPV4)) {
		const struct tp_ipv4 *ip = ipv4_of(segment);

		segment->l4 = L3 + sizeof(*ip);
		if (ip->version_length != 0x45 || ip->protocol != TP_TCP ||
		    ip->fragment_be & ~tp_be16(TP_IPV4_DONT_FRAGMENT) ||
		    L3 + tp_be16(ip->length_be) != frame.length)
			return false;
	} else {
		const struct tp_ipv6 *ip = ipv6_of(segment);

		segment->l4 = L3 + sizeof(*ip);
		if (eth->type_be != tp_be16(TP_ETH_IPV6) || ip->next != TP_TCP ||
		    segment->l4 + tp_be16(ip->payload_be) != frame.length)
			return false;
	}
	if (frame.length < segment->l4 + sizeof(struct tp_tcp))
		return false;
	segment->payload = segment->l4 + (tcp_of(segment)->data_offset >> 4) * 4;
	segment->length = frame.length - segment->payload;
	return segment->payload >= segment->l4 + sizeof(struct tp_tcp) &&
	       segment->payload < frame.length &&
	       (tcp_of(segment)->flags & ~TP_TCP_PSH) == TP_TCP_ACK;
}

static u64 sum_pseudo_header(const struct segment *segment)
{
	u64 sum = tp_be16(TP_TCP) + tp_be16(segment->payload - segment->l4 + segment->length);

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
	struct segment copy = { to, from->l4, from->payload, length };

	__builtin_memcpy(to, from->start, from->payload);
	if (is_ipv4(&copy)) {
		ipv4_of(&copy)->length_be = tp_be16(copy.payload - L3 + length);
		ipv4_of(&copy)->checksum = 0;
	} else {
		ipv6_of(&copy)->payload_be = tp_be16(copy.payload - copy.l4 + length);
	}
	tcp_of(&copy)->checksum = 0;
	return copy;
}

/* Whether segmentation would make `next` after `nth` full segments like the first. */
static bool follows(const struct segment *first, u32 nth, const struct segment *next)
{
	u8 expected_bytes[MAX_HEADERS], seen_bytes[MAX_HEADERS];
	struct segment expected, seen;

	if (next->payload != first->payload || next->length > first->length ||
	    tcp_of(next)->ports_be != tcp_of(first)->ports_be ||
	    first->payload - L3 + nth * first->length + next->length > TP_MAX_IP_LENGTH)
		return false;
	expected = rewrite(expected_bytes, first, 0);
	seen = rewrite(seen_bytes, next, 0);
	if (is_ipv4(first))
		ipv4_of(&expected)->id_be = tp_be16(tp_be16(ipv4_of(first)->id_be) + nth);
	tcp_of(&expected)->sequence_be =
		tp_be32(tp_be32(tcp_of(first)->sequence_be) + nth * first->length);
	tcp_of(&seen)->flags &= ~TP_TCP_PSH;
	return !__builtin_memcmp(expected_bytes, seen_bytes, first->payload);
}

u32 tp_merge(const struct tp_bytes *frames, u32 count, struct tp_merged *merged)
{
	struct segment first, last, next, whole;
	u32 taken = 1;

	if (count < 2 || !parse(frames[0], &first))
		return 1;
	for (last = first; taken < count; taken++, last = next)
		if (last.length != first.length || tcp_of(&last)->flags & TP_TCP_PSH ||
		    !parse(frames[taken], &next) || !follows(&first, taken, &next) ||
		    !is_sound(&next))
			break;
	if (taken == 1 || !is_sound(&first))
		return 1;

	whole = rewrite(merged->headers, &first, (taken - 1) * first.length + last.length);
	if (is_ipv4(&whole))
		ipv4_of(&whole)->checksum = ~tp_fold(tp_sum_words(ipv4_of(&whole), 5));
	tcp_of(&whole)->flags = tcp_of(&last)->flags;
	tcp_of(&whole)->checksum = tp_fold(sum_pseudo_header(&whole));
	merged->offload = (struct tp_offload){
		.flags = NEEDS_CHECKSUM,
		.gso_type = is_ipv4(&whole) ? GSO_TCPV4 : GSO_TCPV6,
		.header_length = whole.payload,
		.gso_size = first.length,
		.checksum_start = whole.l4,
		.checksum_offset = offsetof(struct tp_tcp, checksum),
	};
	return taken;
}
